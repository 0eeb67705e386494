"""How long work reports where it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units done and the units in all. It may raise to stop the work."""


def no_progress(stage: str, done: int, total: int) -> None:
    """Report to nobody."""


def within(progress: Progress, stage: str, part: int, parts: int, *, units: int) -> Progress:
    """Report one part's progress as a share of a longer stage, in which each part has `units` units."""
    return lambda _, done, total: progress(stage, part * units + done * units // max(total, 1), parts * units)
