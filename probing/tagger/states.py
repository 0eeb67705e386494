"""A tagger's own hidden states, as vectors to probe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from probing.data.inputs import Spans
from probing.devices import arithmetic, resolve_device
from probing.encoders.encoder import Coverage, Encoder, Site, Store, Vectors
from probing.errors import DimprobeError
from probing.progress import Progress
from probing.tagger.card import read_card
from probing.tagger.network.tagger import batches_in_order, load_tagger
from probing.tagger.network.word_vectors import LstmEncoder
from probing.tagger.vocabulary import Sentence


@dataclass(frozen=True)
class TaggerStates(Encoder):
    """Layer 0 is the character BiLSTM's vector of a word, and layer n the output of word layer n."""

    folder: Path = field(compare=False)
    device: str = field(compare=False)

    @property
    def name(self) -> str:
        return f"tagger:{self.folder}"

    @property
    def revision(self) -> str:
        return read_card(self.folder, field="model").weights_sha256

    @property
    def layers(self) -> list[int]:
        design = read_card(self.folder, field="model").design
        if design.encoder:
            raise DimprobeError(
                f"This tagger has no hidden states of its own: it reads those of {design.encoder}. Probe that "
                "model instead.",
                field="model",
            )
        return list(range(design.lstm_layers + 1))

    @torch.no_grad()
    def encode(self, spans: Spans, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        if spans.written is not None:
            raise DimprobeError(
                "A tagger reads words, not whole texts or spans. Use another model.", field="model"
            )
        device = resolve_device(self.device)
        lstms = load_tagger(self.folder, device, field="model").encoder
        assert isinstance(lstms, LstmEncoder)
        store.open(dict.fromkeys(sites, (len(spans), lstms.width)))
        start = 0
        for batch in batches_in_order(list(map(Sentence, spans.by_text())), "embedding", progress):
            with arithmetic("float32", device):
                states = lstms.states(batch)
            for site in sites:
                store.write(site, start, states[site.layer].cpu().numpy())
            start += len(states[0])
        return store.finish(Coverage(np.arange(len(spans)), device=device.type))
