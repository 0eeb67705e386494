"""Pictures and recordings as a model's inputs."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from probing.data.inputs import Inputs
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.schema.fields import Medium, Unit
from probing.wording import listing

_SUFFIXES: dict[Medium, str] = {
    "pictures": "jpg jpeg png webp bmp gif tif tiff ppm pgm avif",
    "sound": "wav flac mp3 ogg opus aif aiff au sph",
}
_MEDIUM_OF_SUFFIX = {f".{suffix}": medium for medium, own in _SUFFIXES.items() for suffix in own.split()}
# Only these are opened, whatever a file is called. Pillow hands some others to outside programs.
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
MAX_BYTES, MAX_PIXELS, MAX_ASPECT, MAX_SECONDS, MIN_SECONDS = 2**28, 80_000_000, 50, 1200, 0.03
_MAX_SAMPLES, _THREADS = 2**27, 4
UNREADABLE = "unreadable file"
# The baseline with no model sees a picture at this many pixels a side, and a recording in this many bands.
_BASELINE_SIDE, _BANDS = 16, 40
SPECTRUM_RATE = 16_000


def medium_of(name: str) -> Medium | None:
    return _MEDIUM_OF_SUFFIX.get(PurePath(name).suffix.lower())


class Examined(NamedTuple):
    digest: str
    seconds: float = 0
    fault: str = ""
    """Why the file cannot be used, if so."""


@dataclass(frozen=True)
class MediaFile:
    name: str
    """What the dataset calls it."""
    source: Path | bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        if not self.source.is_file():
            raise ValueError("no such file")
        if self.source.stat().st_size > MAX_BYTES:
            raise ValueError(f"over the limit of {MAX_BYTES >> 20} MiB")
        return self.source.read_bytes()

    def picture(self, enough: int | None = None) -> Image.Image:
        """Upright and in RGB, with white behind what is transparent. A JPEG may shrink to `enough` pixels a side."""
        image: Image.Image = Image.open(io.BytesIO(self.read()), formats=_PICTURE_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
            raise ValueError(
                f"over {MAX_PIXELS // 10**6} megapixels, or {MAX_ASPECT} times as long as it is wide"
            )
        if enough:
            image.draft("RGB", (enough, enough))
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Converting 16 bits of grey would clip them to 8.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")

    def sound(self, rate: int | None = None) -> tuple[NDArray[np.float32], int]:
        """The mean of its channels, and its sampling rate: this one, or else its own."""
        import soundfile  # noqa: PLC0415 (libsndfile)

        with soundfile.SoundFile(io.BytesIO(self.read())) as file:
            if file.frames > min(MAX_SECONDS * file.samplerate, _MAX_SAMPLES // file.channels):
                raise ValueError(f"over the limit of {MAX_SECONDS // 60} minutes or {_MAX_SAMPLES:,} samples")
            samples, own = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
        if len(samples) < MIN_SECONDS * own or not np.isfinite(samples).all():
            raise ValueError(f"under {MIN_SECONDS} seconds of sound")
        if rate in (None, own):
            return samples, own
        from scipy.signal import resample_poly  # noqa: PLC0415 (slow to import)

        return resample_poly(samples, rate, own), rate or own

    def examine(self, medium: Medium) -> Examined:
        """Decode it, since only that shows whether it is whole."""
        try:
            held = replace(self, source=self.read())
            digest = hashlib.sha256(held.read()).hexdigest()
            if medium == "pictures":
                held.picture(1)
                return Examined(digest)
            samples, rate = held.sound()
            return Examined(digest, len(samples) / rate)
        except Exception as error:  # Each decoder has errors of its own.
            return Examined(self.name, fault=str(error) if type(error) is ValueError else "damaged")


@dataclass(frozen=True)
class Media(Inputs):
    """Files of one medium. Each is one example, unless it is a recording with `times`."""

    kind: Medium
    files: Sequence[MediaFile]
    examined: Sequence[Examined]
    starts: NDArray[np.int64]
    times: NDArray[np.float64] | None = None
    """Each example's start and end in seconds: (examples, 2)."""
    wanted: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, files: Sequence[MediaFile], starts: Any = None, times: Any = None) -> "Media":
        media = {medium for file in files if (medium := medium_of(file.name))}
        if len(media) > 1:
            raise DimprobeError("There are both pictures and recordings. Give one kind.", field="dataset")
        # Bytes in a table may have no name.
        kind = media.pop() if media else "sound" if files[0].examine("pictures").fault else "pictures"
        with ThreadPoolExecutor(_THREADS) as threads:
            examined = list(threads.map(lambda file: file.examine(kind), files))
        return cls(kind, files, examined, np.arange(len(files) + 1) if starts is None else starts, times)

    @property
    def medium(self) -> Medium:
        return self.kind

    @property
    def unit(self) -> Unit:
        return "picture" if self.kind == "pictures" else "recording" if self.times is None else "span"

    @cached_property
    def forms(self) -> list[str]:  # type: ignore[override]
        digests = self.spread(np.array([each.digest for each in self.examined])).tolist()
        return (
            digests if self.times is None else list(map(str, zip(digests, self.times.tolist(), strict=True)))
        )

    @cached_property
    def digest(self) -> str:
        wanted = None if self.wanted is None else np.flatnonzero(self.wanted).tolist()
        return digest_of([self.forms, self.starts.tolist(), wanted])

    @property
    def is_readable(self) -> NDArray[np.bool_]:
        """A mask of the examples."""
        return self.spread(np.array([not each.fault for each in self.examined]))

    def notes(self) -> list[str]:
        faults = [
            f"{file} ({each.fault})"
            for file, each in zip(self.files, self.examined, strict=True)
            if each.fault
        ]
        return [f"Files that cannot be read: {listing(faults, 10)}."] if faults else []

    def take(self, inputs: NDArray[np.int64]) -> "Media":
        examples = self.spread(np.isin(np.arange(self.input_count), inputs))
        return Media(
            self.kind,
            [self.files[each] for each in inputs],
            [self.examined[each] for each in inputs],
            np.cumsum([0, *np.diff(self.starts)[inputs]]),
            None if self.times is None else self.times[examples],
        )

    def preview(self, example: int) -> str:
        name = self.files[int(self.input_of(np.array(example)))].name
        return name if self.times is None else "{}, {:g}–{:g} s".format(name, *self.times[example])

    def seconds(self, example: int) -> tuple[float, float]:
        """Where an example of sound starts and ends."""
        if self.times is None:
            return 0, self.examined[example].seconds
        return self.times[example, 0], self.times[example, 1]

    @contextmanager
    def opened(self, number: int) -> Iterator[MediaFile]:
        """A file, which must still be what it was when it was examined."""
        file = self.files[number]
        try:
            held = replace(file, source=file.read())
            if hashlib.sha256(held.read()).hexdigest() != self.examined[number].digest:
                raise ValueError("its content has changed")
            yield held
        except (OSError, ValueError) as error:
            raise DimprobeError(
                f"{file} can no longer be read: {error}. Try again.", field="dataset"
            ) from None

    @cached_property
    def surface(self) -> NDArray[np.float32]:
        """What the baseline with no model sees of each example: its pixels, or its mean spectrum and its length."""
        width = 3 * _BASELINE_SIDE**2 if self.kind == "pictures" else _BANDS + 1
        rows = np.zeros((len(self), width), np.float32)
        for number, (first, stop) in enumerate(pairwise(self.starts)):
            if self.examined[number].fault:
                continue
            with self.opened(number) as file:
                if self.kind == "pictures":
                    rows[first] = np.asarray(
                        file.picture(_BASELINE_SIDE).resize((_BASELINE_SIDE,) * 2)
                    ).ravel()
                    continue
                samples, rate = file.sound(SPECTRUM_RATE)
            for example in range(first, stop):
                start, end = self.seconds(example)
                bands = spectrogram(samples[int(start * rate) : int(end * rate)], _BANDS)
                rows[example] = [*bands.mean(1), np.log(end - start)]
        return rows


def spectrogram(samples: NDArray[np.floating], bands: int) -> NDArray[np.floating]:
    """The log power of sound at `SPECTRUM_RATE` in bands of the mel scale: (bands, frames of 25 ms every 5 ms)."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, 200), 400)[::80]
    power = abs(np.fft.rfft(frames * np.hanning(400), 1024)) ** 2
    mels = np.log1p(np.fft.rfftfreq(1024, 1 / SPECTRUM_RATE) / 700)
    filters = (1 - abs(mels / mels[-1] * (bands + 1) - np.arange(1, bands + 1)[:, None])).clip(min=0)
    return np.log10(filters @ power.T / filters.sum(1, keepdims=True) + 1e-10)
