"""How long work reports where it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units done and the units in all. It may raise to stop the work."""

# A job's status keeps the short names, which programs may read.
_IN_WORDS = {
    "embedding": "running the model",
    "screening": "shortlisting the dimensions",
    "probing": "selecting and scoring dimensions",
    "cards": "making the cards",
    "saving": "saving the results",
    "logging": "recording in MLflow",
    "members": "running the study's probes",
}

_SHARES = {"embedding": 0.6, "screening": 0.3, "members": 0.9, "uploading": 1.0, "downloading": 1.0}
_QUICK_STAGES = ("reading", "loading", "waiting", "unpacking", "downloading ")


def in_words(stage: str) -> str:
    """What people are shown for a stage."""
    return _IN_WORDS.get(stage, stage)


def no_progress(stage: str, done: int, total: int) -> None:
    """Report to nobody."""


def in_parts(progress: Progress, stage: str, parts: int) -> Iterator[Progress]:
    """A callback for each part of one long stage, in order. Each part counts as 100 units."""
    return (partial(_report_part, progress, stage, part, parts) for part in range(parts))


def _report_part(
    progress: Progress, stage: str, part: int, parts: int, _: str, done: int, total: int
) -> None:
    progress(stage, 100 * part + 100 * done // max(total, 1), 100 * parts)


class Overall:
    """One share of the whole job, which only grows, from the progress of its stages.

    The stages are not known beforehand, so each new one is given a typical share of what is left.
    """

    def __init__(self) -> None:
        self._share = 0.0
        self._stages: dict[str, tuple[float, float]] = {}  # Where each began, and how far it has come.

    def advance(self, stage: str, done: int, total: int) -> float:
        fraction = done / total if total else 0.0
        start, before = self._stages.get(stage, (self._share, 0.0))
        if fraction < before:  # The stage has begun again, as in a second pass of the model.
            start = self._share
        self._stages[stage] = start, fraction
        is_quick = stage.startswith(_QUICK_STAGES)
        weight = _SHARES.get(stage, 0.05 if is_quick else 0.8)
        self._share = max(self._share, start + (1 - start) * weight * fraction)
        return self._share


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Progress]:
    """One bar, for a script or a notebook."""
    from tqdm import tqdm  # noqa: PLC0415 (the command line has a bar of its own)

    overall = Overall()
    with tqdm(
        desc="starting", total=1000, disable=quiet, leave=False, bar_format="{desc}: {percentage:.0f}%|{bar}|"
    ) as bar:

        def advance(stage: str, done: int, total: int) -> None:
            bar.desc = in_words(stage)
            bar.update(round(1000 * overall.advance(stage, done, total)) - bar.n)

        yield advance
