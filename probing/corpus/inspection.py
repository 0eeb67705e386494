"""The document that `inspect --json` prints. Light: no NumPy."""

from pydantic import BaseModel, ConfigDict


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Count(_Part):
    tokens: int
    types: int
    """Distinct forms, case-sensitive."""


class Size(_Part):
    sentences: int
    words: int


class Inspection(_Part):
    """What a treebank offers to probe, and why the rest is left out."""

    treebank: str
    language: str | None
    data_hash: str
    min_types: int
    splits: dict[str, Size]
    counts: dict[str, dict[str, dict[str, Count]]]
    """By attribute, value and split, for the splits that exist."""
    eligible: dict[str, list[str]]
    """The values that a probe would keep, by attribute."""
    left_out: dict[str, dict[str, str]]
    """The reason for every other value in `counts`, by attribute."""
    on_request: list[str]
    """Attributes that are counted and probed only when named."""
    skipped: dict[str, int]
    """Words left out, by reason."""
    notes: list[str]
