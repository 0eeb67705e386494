"""A Hugging Face model as an encoder. Only a miss in the cache imports torch and transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from probing.data.dataset import Spans
from probing.encoders.encoder import Encoder, Site, Store, Vectors
from probing.encoders.hf.checkpoint import Checkpoint
from probing.io.disk import remembered
from probing.progress import Progress
from probing.schema.probe_request import Pooling, Precision

if TYPE_CHECKING:
    from probing.encoders.hf.borrowed import BorrowedModel
    from probing.encoders.hf.models import Model
    from probing.encoders.hf.network import LanguageModel


@dataclass(frozen=True)
class Transformer(Encoder):
    weights: "Checkpoint | BorrowedModel" = field(compare=False)
    pooling: Pooling = "mean"
    precision: Precision = "float32"
    untrained_seed: int | None = None
    """With a seed, the weights are random."""
    device: str = field(default="auto", compare=False)

    @property
    def name(self) -> str:
        return self.weights.name + ("" if self.untrained_seed is None else " (untrained)")

    @property
    def revision(self) -> str:
        return self.weights.revision

    @property
    def layers(self) -> list[int]:
        return list(range(remembered(["depth", self.revision], lambda: self._model().depth) + 1))

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "revision": self.weights.fingerprint()}

    def encode(self, spans: Spans, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        from probing.encoders.hf.streaming import Stream  # noqa: PLC0415

        model, seed = self._model(), self.untrained_seed
        network = (
            model.network(self.device, progress)
            if seed is None
            else model.untrained_network(seed, self.device, progress)
        )
        return Stream(self.name, spans, model.tokenizer, network, self.pooling).encode(
            sites, self.precision, store, progress
        )

    def too_long(self, spans: Spans) -> list[int]:
        return remembered(
            ["too long", self.revision, spans.digest], lambda: self._model().tokenizer.too_long(spans)
        )

    def in_float32(self) -> Encoder | None:
        return None if self.precision == "float32" else replace(self, precision="float32")

    def untrained(self, seed: int) -> Encoder:
        return replace(self, untrained_seed=seed)

    def language_model(self) -> "Callable[[Progress], LanguageModel]":
        model = self._model()
        return partial(model.language_model, self.device) if model.predicts else super().language_model()

    def _model(self) -> "Model":
        from probing.encoders.hf.models import stored_model  # noqa: PLC0415

        return (
            stored_model(self.weights, self.revision)
            if isinstance(self.weights, Checkpoint)
            else self.weights
        )
