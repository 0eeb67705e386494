"""What a card shows of a picture or a recording: small files in base 64, which a page holds with no script."""

import base64
import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

from probing.data.media import SPECTRUM_RATE, Media, spectrogram

_SIDE, _CURVE_HEIGHT, _BANDS = 112, 40, 72  # pixels
_ORANGE, _BLUE = (240, 135, 0), (70, 160, 230)
# A spectrogram shows this many powers of ten below its loudest.
_POWERS_SHOWN = 6
_SECONDS_SHOWN = 2


def thumbnail(
    media: Media, example: int, seen: Image.Image | None, levels: NDArray[np.floating] | None
) -> dict[str, Any]:
    """A snippet's `picture` and `sound`. `seen` is the picture that the model saw, and `levels` are by position."""
    with media.opened(int(media.input_of(np.array(example)))) as file:
        if media.medium == "pictures":
            return {"picture": _of_picture(seen or file.picture(_SIDE), levels)}
        samples, rate = file.sound(SPECTRUM_RATE)
    # Of a recording, the part around the example's peak is shown.
    length, (start, end) = len(samples) / rate, media.seconds(example)
    heights = np.zeros(1) if levels is None else levels
    times = (np.arange(len(heights)) + 0.5) * length / len(heights)
    within = np.flatnonzero((start <= times) & (times <= end))
    peak = (start + end) / 2 if levels is None or not len(within) else times[within[heights[within].argmax()]]
    low = max(0, min(peak - _SECONDS_SHOWN / 2, length - _SECONDS_SHOWN))
    high = min(low + _SECONDS_SHOWN, length)
    shown = samples[int(low * rate) : int(high * rate)]
    span = None if media.times is None else ((start - low) / (high - low), (end - low) / (high - low))
    bars = None if levels is None else levels[(low <= times) & (times <= high)]
    return {"picture": _of_sound(shown, bars, span), "sound": _playable(shown)}


def _of_picture(picture: Image.Image, levels: NDArray[np.floating] | None) -> str:
    """The picture, and beside it a map of `levels`, which lie from −1 to 1 on a square grid."""
    shown = ImageOps.pad(picture, (_SIDE, _SIDE), color="white")
    if levels is None:
        return _as_jpeg(shown)
    # A class token and any registers come before the grid.
    side = math.isqrt(len(levels))
    grid = Image.fromarray(levels[-(side**2) :].reshape(side, side).astype(np.float32))
    heat = np.asarray(grid.resize(shown.size, Image.Resampling.BILINEAR))[..., None]
    faded = 110 + np.asarray(shown.convert("L"))[..., None] / 2
    mapped = faded + abs(heat) ** 0.7 * (np.where(heat > 0, _ORANGE, _BLUE) - faded)
    return _as_jpeg(Image.fromarray(np.hstack([np.asarray(shown), mapped.astype(np.uint8)])))


def _of_sound(
    samples: NDArray[np.floating], levels: NDArray[np.floating] | None, span: tuple[float, float] | None
) -> str:
    """A spectrogram above bars for `levels`, from −1 to 1. `span` is underlined, and given in shares of the length."""
    powers, width = spectrogram(samples, _BANDS)[::-1], 2 * _SIDE
    shades = (255 * (powers.max() - powers) / _POWERS_SHOWN).clip(0, 255).astype(np.uint8)
    image = Image.new("RGB", (width, _BANDS + (4 if levels is None else _CURVE_HEIGHT)), "white")
    image.paste(Image.fromarray(shades).resize((width, _BANDS)))
    draw, zero, reach = ImageDraw.Draw(image), _BANDS + 0.75 * _CURVE_HEIGHT, 0.65 * _CURVE_HEIGHT
    if levels is not None:
        edges = np.linspace(0, width, len(levels) + 1)
        for left, right, level in zip(edges, edges[1:], levels, strict=False):
            top, bottom = sorted((zero, zero - reach * level))
            draw.rectangle((left, top, right, bottom), _ORANGE if level > 0 else _BLUE)
        draw.line((0, zero, width, zero), "grey")
    if span:
        draw.line((width * span[0], _BANDS + 1, width * span[1], _BANDS + 1), "black", 3)
    return _as_jpeg(image)


def _playable(samples: NDArray[np.floating]) -> str:
    import soundfile  # noqa: PLC0415 (libsndfile)

    loud = 0.9 * samples / max(float(abs(samples).max()), 1e-4)
    soundfile.write(file := io.BytesIO(), loud, SPECTRUM_RATE, format="MP3")
    return base64.b64encode(file.getvalue()).decode()


def _as_jpeg(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
