"""A whole text through the model and into a store, a chunk of sentences at a time.

One thread tokenises the next chunk and another writes the last batch while the model runs, and memory
does not grow with the text.
"""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from torch import Tensor

from probing.data.dataset import Spans
from probing.encoders.encoder import NO_VECTOR, Coverage, Site, Store, Vectors, first_bad_row, not_finite
from probing.encoders.hf.batches import Batch, Window, collate, pack, windows, word_vectors
from probing.encoders.hf.network import Network
from probing.encoders.hf.subtokens import Pieces, WordTokenizer
from probing.errors import DimprobeError
from probing.progress import Progress


@dataclass(frozen=True)
class Pace:
    chunk_words: int
    """Sorted by length together, and the most work that a kill can lose."""
    batch_tokens: int
    max_padding: float


PACES = {
    # Enough rows to keep each thread's matrix product efficient; more would fall out of the cache.
    "cpu": Pace(16_384, max(768, 256 * torch.get_num_threads()), 0.035),
    # Here one more batch costs more than some padding does.
    "cuda": Pace(131_072, 32_768, 0.2),
}
_WRITES_IN_FLIGHT = 3
_PRECISION_SAMPLE_TEXTS = 32


class Stream:
    def __init__(
        self, name: str, spans: Spans, tokenizer: WordTokenizer, network: Network, pooling: str
    ) -> None:
        self._name, self._spans, self._tokenizer, self._network, self._pooling = (
            name,
            spans,
            tokenizer,
            network,
            pooling,
        )
        self._pieces: Pieces = {}
        self._starts = spans.text_starts.tolist()
        self._pace = PACES.get(network.device.type, PACES["cpu"])
        self._batch_tokens = self._pace.batch_tokens

    def encode(self, sites: Sequence[Site], precision: str, store: Store, progress: Progress) -> Vectors:
        """Every site, in one pass over the texts that the store does not have yet."""
        first = store.open({site: (len(self._spans), self._network.widths[site.layer]) for site in sites})
        self._write_from(first, sites, precision, store, progress)
        pieces = self._tokenizer.learn(self._spans.forms, self._pieces)
        tokens = [pieces[form] for form in self._spans.forms]
        rows = np.where(list(map(bool, tokens)), np.arange(len(tokens)), NO_VECTOR)
        errors = {} if precision == "float32" else self._precision_notes(sites, precision)
        return store.finish(Coverage(rows, "no sub-token", self._tokenizer_notes(tokens), errors))

    def _tokenizer_notes(self, words: list[list[int]]) -> list[str]:
        notes, capacity = [], self._tokenizer.capacity
        if capacity and (cut := sum(len(word) > capacity for word in words)):
            notes.append(f"Words cut to the {capacity} sub-tokens that the model takes: {cut:,}.")
        if unknown := sum(word == [self._tokenizer.unknown] for word in words):
            notes.append(f"Words that the model reads as its unknown token: {unknown:,} of {len(words):,}.")
        return notes

    def _precision_notes(self, sites: Sequence[Site], precision: str) -> dict[int, str]:
        """How far each layer is from float32, on a seeded sample of the texts."""
        count = self._spans.text_count
        if not (
            batches := self._batches(
                random.Random(0).sample(range(count), min(count, _PRECISION_SAMPLE_TEXTS))
            )
        ):
            return {}

        def embed_sample(arithmetic: str) -> list[Tensor]:
            parts = [vectors for batch in batches for _, vectors in self._run(batch, sites, arithmetic)]
            return [torch.cat(layer) for layer in zip(*parts, strict=True)]

        return {
            site.layer: f"In {precision}, layer {site.layer} differs from float32 by a relative error of "
            f"{float((fast - exact).norm() / exact.norm()):.1e}, measured on {len(exact):,} words."
            for site, fast, exact in zip(sites, embed_sample(precision), embed_sample("float32"), strict=True)
        }

    def _write_from(
        self, first: int, sites: Sequence[Site], precision: str, store: Store, progress: Progress
    ) -> None:
        done, total = self._starts[first], self._starts[-1]
        progress("embedding", done, total)
        writes: deque[Future[None]] = deque()
        with ThreadPoolExecutor(1) as disk:
            for stop, batches in self._prepared_chunks(first):
                for batch in batches:
                    for part, vectors in self._run(batch, sites, precision):
                        writes.append(
                            disk.submit(self._write, store, sites, part.windows, *_to_host(vectors))
                        )
                        while len(writes) > _WRITES_IN_FLIGHT:
                            writes.popleft().result()
                        done += len(part.starts)
                        progress("embedding", done, total)
                while writes:  # A failed write must surface before its chunk is recorded as done.
                    writes.popleft().result()
                writes.append(disk.submit(store.checkpoint, stop))
            while writes:
                writes.popleft().result()
        progress("embedding", total, total)

    def _batches(self, chosen: range | list[int]) -> list[Batch]:
        """These sentences, ready for the model."""
        self._tokenizer.learn(chain.from_iterable(map(self._spans.in_text, chosen)), self._pieces)
        inputs: list[Window] = []
        for number in chosen:
            words = [self._pieces[form] for form in self._spans.in_text(number)]
            inputs += windows(words, self._starts[number], self._tokenizer)
        return [self._collate(batch) for batch in pack(inputs, self._batch_tokens, self._pace.max_padding)]

    def _run(
        self, batch: Batch, sites: Sequence[Site], precision: str
    ) -> Iterator[tuple[Batch, list[Tensor]]]:
        """The batch's word vectors, in halves if it is more than the device's memory takes."""
        count = len(batch.windows)
        if batch.tokens.numel() <= self._batch_tokens or count == 1:
            try:
                vectors = word_vectors(self._network, batch, [site.layer for site in sites], precision)
            except torch.OutOfMemoryError:
                if count == 1:
                    raise DimprobeError(
                        f"The GPU has too little free memory for one input of {batch.tokens.numel()} "
                        "sub-tokens. Use device 'cpu', fewer layers or a smaller model.",
                        field="device",
                    ) from None
                self._batch_tokens = (count + 1) // 2 * batch.tokens.shape[1]
            else:
                yield batch, vectors
                return
        # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
        for half in (batch.windows[: count // 2], batch.windows[count // 2 :]):
            yield from self._run(self._collate(half), sites, precision)

    def _collate(self, inputs: list[Window]) -> Batch:
        return collate(inputs, self._tokenizer.padding, self._pooling)

    def _prepared_chunks(self, first: int) -> Iterator[tuple[int, list[Batch]]]:
        """Each chunk's last sentence and batches, made while the chunk before it is in the model."""
        cuts = [first]
        for number in range(first + 1, len(self._starts)):
            full = self._starts[number] - self._starts[cuts[-1]] >= self._pace.chunk_words
            if full or number == self._spans.text_count:
                cuts.append(number)
        chunks = [range(start, stop) for start, stop in pairwise(cuts)]
        with ThreadPoolExecutor(1) as tokenising:
            ahead = deque(tokenising.submit(self._batches, chunk) for chunk in chunks[:1])
            for number, chunk in enumerate(chunks, 1):
                ahead.extend(tokenising.submit(self._batches, later) for later in chunks[number : number + 1])
                yield chunk.stop, ahead.popleft().result()

    def _write(
        self,
        store: Store,
        sites: Sequence[Site],
        inputs: list[Window],
        layers: list[Tensor],
        copied: torch.cuda.Event | None,
    ) -> None:
        if copied is not None:
            copied.synchronize()
        bounds = [0, *accumulate(window.words for window in inputs)]
        for site, tensor in zip(sites, layers, strict=True):
            vectors = tensor.numpy()
            if (row := first_bad_row(vectors)) is not None:
                words = [window.first_word + at for window in inputs for at in range(window.words)]
                remedy = "Check the model's weights, and use precision 'float32'."
                raise not_finite(self._name, site, self._spans, words[row], remedy)
            for window, (start, stop) in zip(inputs, pairwise(bounds), strict=True):
                store.write(site, window.first_word, vectors[start:stop])


def _to_host(vectors: list[Tensor]) -> tuple[list[Tensor], torch.cuda.Event | None]:
    """Start copying from the GPU. Only the writing thread waits for the copy."""
    if not vectors[0].is_cuda:
        return [tensor.cpu() for tensor in vectors], None
    copies = [tensor.to("cpu", non_blocking=True) for tensor in vectors]
    copied = torch.cuda.Event()
    copied.record()
    return copies, copied
