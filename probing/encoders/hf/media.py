"""From pictures and recordings to what a model is given, by its own processor, and to the positions that are pooled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from probing.data.media import UNREADABLE, Media
from probing.devices import in_threads
from probing.encoders.hf.lens import Columns
from probing.encoders.hf.preprocessing import Piece, Window
from probing.encoders.hf.runner import Keywords
from probing.encoders.hf.subtokens import pooled_part
from probing.schema.fields import Medium

MEDIUM_OF_INPUT: dict[str, Medium] = {
    "input_ids": "text",
    "pixel_values": "pictures",
    "input_values": "sound",
    "input_features": "sound",
}
_WINDOW_SECONDS = 30
# A picture or a window of sound counts as this many words, which keeps a chunk's arrays near 50 MB.
_COST = 256


@dataclass(frozen=True)
class MediaCollator:
    """Stacks what a processor made of each input. Nothing is padded here."""

    processor: Any
    name: str
    """The keyword by which the model takes its input."""
    example: NDArray[np.float32]
    positions: int
    """How many the model makes of `example`. A convolutional network has more in its lower layers."""
    is_ragged: ClassVar[bool] = False

    def collate(self, inputs: Sequence[Any], side: str = "right") -> Keywords:
        return {self.name: torch.from_numpy(np.stack(inputs))}

    def sample(self, padding: int = 0, filler: int = 0) -> Keywords:
        return self.collate([self.example])

    def shape_of(self, keywords: Keywords) -> tuple[int, int]:
        return len(keywords[self.name]), self.positions


@dataclass(frozen=True)
class PictureCollator(MediaCollator):
    def visible(self, pixels: NDArray[np.float32]) -> Image.Image:
        """The picture as the model saw it, scaled and cropped."""
        colours = pixels.transpose(1, 2, 0)
        if getattr(self.processor, "do_normalize", False):
            colours = colours * np.array(self.processor.image_std) + np.array(self.processor.image_mean)
        return Image.fromarray((255 * colours).round().clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class SoundCollator(MediaCollator):
    """For Whisper, whose processor pads every recording to 30 seconds."""

    hop: int
    """The samples from one position to the next."""

    def frames(self, samples: int) -> int:
        """How many positions hold this many samples."""
        return math.ceil(samples / self.hop)


@dataclass(frozen=True)
class WaveformCollator(SoundCollator):
    """For wav2vec2 and its like. Some normalise over time, padding included, so each recording is run alone."""

    reach: int
    """The samples that one position sees."""
    is_ragged: ClassVar[bool] = True

    def frames(self, samples: int) -> int:
        return (samples - self.reach) // self.hop + 1

    def shape_of(self, keywords: Keywords) -> tuple[int, int]:
        return len(keywords[self.name]), self.frames(keywords[self.name].shape[1])


def _processed(processor: Any, name: str, content: Any) -> NDArray[np.float32]:
    rate = {} if isinstance(content, Image.Image) else {"sampling_rate": processor.sampling_rate}
    return np.asarray(processor(content, return_tensors="np", **rate)[name][0], np.float32)


def collator_of(processor: Any, stack: Any) -> MediaCollator:
    """Raises ValueError for a model whose positions cannot be told from its padding."""
    name, config, noise = stack.main_input_name, stack.config, np.random.default_rng(0)
    process = partial(_processed, processor, name)
    if MEDIUM_OF_INPUT[name] == "pictures":
        wide, tall = (
            process(Image.fromarray(noise.integers(256, size=(*size, 3), dtype=np.uint8)))
            for size in ((48, 64), (64, 48))
        )
        if wide.shape != tall.shape or wide.ndim != 3:
            raise ValueError(
                "its processor does not bring all pictures to one size, as ViT's and ResNet's do"
            )
        with torch.inference_mode():
            state = stack(torch.from_numpy(wide)[None].to(next(stack.parameters()))).last_hidden_state
        return PictureCollator(
            processor, name, wide, state.shape[1] if state.ndim == 3 else state[0, 0].numel()
        )
    example = process(noise.normal(0, 0.1, processor.sampling_rate // 4))
    if hasattr(config, "conv_stride") and name == "input_values":
        strides = np.cumprod([1, *config.conv_stride])
        reach = 1 + int((np.array(config.conv_kernel) - 1) @ strides[:-1])
        return WaveformCollator(processor, name, example, 0, int(strides[-1]), reach)
    if hasattr(processor, "n_samples") and (positions := getattr(config, "max_source_positions", None)):
        return SoundCollator(processor, name, example, positions, processor.n_samples // positions)
    raise ValueError(
        "of the models of sound, dimprobe reads only those that are built like wav2vec2 or Whisper"
    )


class MediaPreprocessor:
    """A picture pools all its positions, any class token too. A recording pools those that are not padding."""

    missing_reason = UNREADABLE

    def __init__(self, inputs: Media, collator: Any, pooling: str) -> None:
        self.inputs, self._collator, self._pooling = inputs, collator, pooling
        self._wanted = inputs.is_readable if inputs.wanted is None else inputs.is_readable & inputs.wanted

    def costs(self) -> NDArray[np.int64]:
        return np.array([_COST * (1 + int(each.seconds // _WINDOW_SECONDS)) for each in self.inputs.examined])

    def has_vector(self) -> NDArray[np.bool_]:
        return self.inputs.is_readable

    def notes(self) -> list[str]:
        long = sum(each.seconds > _WINDOW_SECONDS for each in self.inputs.examined)
        note = f"Recordings that were read in windows of at most {_WINDOW_SECONDS} seconds: {long:,}."
        return [*self.inputs.notes(), *([note] if long else [])]

    def windows(self, inputs: Sequence[int]) -> list[Window]:
        return [window for own in in_threads(self._windows_of, inputs) for window in own if window.pieces]

    def _windows_of(self, number: int) -> list[Window]:
        first, stop = self.inputs.starts[number : number + 2]
        if not (examples := (first + np.flatnonzero(self._wanted[first:stop])).tolist()):
            return []
        parts = self.parts(number)
        ends = np.cumsum([0, *(real for _, _, real in parts)]).tolist()
        stretches = {example: self.pooled(example, ends[-1]) for example in examples}
        return [
            Window(
                content,
                length,
                [
                    Piece(example, max(start, low) - low, min(end, high) - low, end - start)
                    for example, (start, end) in stretches.items()
                    if start < high and low < end
                ],
            )
            for (content, length, _), low, high in zip(parts, ends, ends[1:], strict=False)
        ]

    def parts(self, number: int) -> list[tuple[NDArray[np.float32], int, int]]:
        """Each window of an input: its content, its positions, and how many of those are not padding."""
        collator = self._collator
        process = partial(_processed, collator.processor, collator.name)
        with self.inputs.opened(number) as file:
            if isinstance(collator, PictureCollator):
                return [(process(file.picture()), collator.positions, collator.positions)]
            samples, rate = file.sound(collator.processor.sampling_rate)
        longest = collator.positions * collator.hop or _WINDOW_SECONDS * rate
        size = math.ceil(len(samples) / math.ceil(len(samples) / longest) / collator.hop) * collator.hop
        parts = []
        for start in range(0, len(samples), size):
            # A waveform's window takes a few samples more, so that its last position meets the next window's first.
            own = samples[start : start + size + getattr(collator, "reach", collator.hop) - collator.hop]
            frames = collator.frames(len(own))
            parts.append((process(own), collator.positions or frames, frames))
        return parts

    def pooled(self, example: int, positions: int) -> tuple[int, int]:
        """The example's stretch of its input's positions. A span shorter than one position takes the nearest."""
        start, stop = 0, positions
        if self.inputs.times is not None:
            places = self.inputs.times[example] * self._collator.processor.sampling_rate / self._collator.hop
            start, stop = np.minimum(places.round(), positions).astype(int).tolist()
            if start == stop:
                start = min(int(places.mean()), positions - 1)
                stop = start + 1
        return pooled_part(start, stop, self._pooling)


@dataclass(frozen=True)
class Firing:
    """Where some dimensions fire in one input."""

    activations: list[NDArray[np.float32]]
    """For each address, one for each position."""
    seen: Image.Image | None
    """The picture as the model saw it."""


class MediaLens(Columns):
    """Reads a few dimensions at every position of pictures or recordings."""

    def firings(self, media: Media, inputs: Sequence[int]) -> Iterator[Firing]:
        preprocessor = MediaPreprocessor(media, self._runner.collator, "mean")
        collator = self._runner.collator
        for number in inputs:
            parts: list[list[NDArray[np.float32]]] = [[] for _ in range(self._count)]
            for content, length, real in preprocessor.parts(number):
                for places, columns in self.read(self._runner, [content]):
                    for place, own in zip(places, columns[0].cpu().numpy().T, strict=True):
                        parts[place].append(own[:real] if len(own) == length else own)
            seen = collator.visible(content) if isinstance(collator, PictureCollator) else None
            yield Firing(list(map(np.concatenate, parts)), seen)
