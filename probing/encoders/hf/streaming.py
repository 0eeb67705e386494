"""A whole text through the model and into the cache, a chunk of sentences at a time.

One thread tokenises the next chunk and another writes the last batch while the model runs, and memory
does not grow with the text.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from probing.encoders.cache.filling import LayerWriter
from probing.encoders.encoder import Sentences, first_bad_row, not_finite
from probing.encoders.hf.batches import Window, pack, windows
from probing.encoders.hf.forward import Batch, collate, word_vectors
from probing.encoders.hf.network import Network
from probing.encoders.hf.subtokens import Pieces, WordTokenizer
from probing.errors import DimprobeError
from probing.progress import Progress
from probing.schema.probe_request import EmbeddingSettings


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


class Stream:
    def __init__(
        self, sentences: Sentences, tokenizer: WordTokenizer, network: Network, settings: EmbeddingSettings
    ) -> None:
        self.pieces: Pieces = {}
        self._sentences = sentences
        self._starts = [0, *accumulate(map(len, sentences))]
        self._tokenizer = tokenizer
        self._network = network
        self._settings = settings
        self._pace = PACES[network.device.type]
        self._batch_tokens = self._pace.batch_tokens

    def write_to(self, writer: LayerWriter, progress: Progress) -> None:
        """Embed every sentence that the writer does not have yet."""
        done, total = self._starts[writer.sentences_done], self._starts[-1]
        progress("embedding", done, total)
        writes: deque[Future[None]] = deque()
        with ThreadPoolExecutor(1) as disk:
            for stop, batches in self._prepared_chunks(writer.sentences_done):
                for batch in batches:
                    for part, vectors in self.run(batch, writer.layers, self._settings.precision):
                        writes.append(disk.submit(self._write, writer, part.windows, *_to_host(vectors)))
                        while len(writes) > _WRITES_IN_FLIGHT:
                            writes.popleft().result()
                        done += len(part.starts)
                        progress("embedding", done, total)
                while writes:  # A failed write must surface before its chunk is recorded as done.
                    writes.popleft().result()
                writes.append(disk.submit(writer.checkpoint, stop))
            while writes:
                writes.popleft().result()
        progress("embedding", total, total)

    def batches(self, chosen: range | list[int]) -> list[Batch]:
        """These sentences, ready for the model."""
        self._tokenizer.learn([self._sentences[number] for number in chosen], self.pieces)
        inputs: list[Window] = []
        for number in chosen:
            words = [self.pieces[form] for form in self._sentences[number]]
            inputs += windows(words, self._starts[number], self._tokenizer)
        return [self._collate(batch) for batch in pack(inputs, self._batch_tokens, self._pace.max_padding)]

    def run(self, batch: Batch, layers: list[int], precision: str) -> Iterator[tuple[Batch, list[Tensor]]]:
        """The batch's word vectors, in halves if it is more than the device's memory takes."""
        count = len(batch.windows)
        if batch.tokens.numel() <= self._batch_tokens or count == 1:
            try:
                vectors = word_vectors(self._network, batch, layers, precision)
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
            yield from self.run(self._collate(half), layers, precision)

    def _collate(self, inputs: list[Window]) -> Batch:
        return collate(inputs, self._tokenizer.padding, self._settings.pooling)

    def _prepared_chunks(self, first: int) -> Iterator[tuple[int, list[Batch]]]:
        """Each chunk's last sentence and batches, made while the chunk before it is in the model."""
        cuts = [first]
        for number in range(first + 1, len(self._starts)):
            full = self._starts[number] - self._starts[cuts[-1]] >= self._pace.chunk_words
            if full or number == len(self._sentences):
                cuts.append(number)
        chunks = [range(start, stop) for start, stop in pairwise(cuts)]
        with ThreadPoolExecutor(1) as tokenising:
            ahead = deque(tokenising.submit(self.batches, chunk) for chunk in chunks[:1])
            for number, chunk in enumerate(chunks, 1):
                ahead.extend(tokenising.submit(self.batches, later) for later in chunks[number : number + 1])
                yield chunk.stop, ahead.popleft().result()

    def _write(
        self, writer: LayerWriter, inputs: list[Window], layers: list[Tensor], copied: torch.cuda.Event | None
    ) -> None:
        if copied is not None:
            copied.synchronize()
        bounds = [0, *accumulate(window.words for window in inputs)]
        for layer, tensor in zip(writer.layers, layers, strict=True):
            vectors = tensor.numpy()
            if (row := first_bad_row(vectors)) is not None:
                words = [window.first_word + at for window in inputs for at in range(window.words)]
                remedy = "Check the model's weights, and use precision 'float32'."
                raise not_finite(self._settings.model, layer, self._sentences, words[row], remedy)
            for window, (start, stop) in zip(inputs, pairwise(bounds), strict=True):
                writer.write(layer, window.first_word, vectors[start:stop])


def _to_host(vectors: list[Tensor]) -> tuple[list[Tensor], torch.cuda.Event | None]:
    """Start copying from the GPU. Only the writing thread waits for the copy."""
    if not vectors[0].is_cuda:
        return vectors, None
    copies = [tensor.to("cpu", non_blocking=True) for tensor in vectors]
    copied = torch.cuda.Event()
    copied.record()
    return copies, copied
