"""What `inspect` reports of a dataset's contents."""

from probing.schema.fields import DatasetRecord, Record, Unit


class Occurrences(Record):
    tokens: int
    types: int
    """Distinct forms, case-sensitive."""


class Size(Record):
    sentences: int
    words: int


class Inspection(DatasetRecord):
    """What a dataset offers to probe, and why the rest is left out."""

    language: str | None
    data_hash: str
    unit: Unit = "word"
    """What "words" and "tokens" count: words, spans or whole texts."""
    min_types: int
    """The distinct examples that a value needs in each split."""
    splits: dict[str, Size]
    counts: dict[str, dict[str, dict[str, Occurrences]]]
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
