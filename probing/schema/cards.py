"""What one dimension does: the format of a card, and the request for a stored probe's cards."""

from typing import Self

from pydantic import Field, model_validator

from probing.errors import DimprobeError
from probing.schema.fields import (
    DatasetLocation,
    Device,
    FileLocation,
    Index,
    ModelLocation,
    Name,
    Record,
    ResultLocation,
    SaeLocation,
    Settings,
    Unit,
    absent,
    last_part,
)
from probing.schema.names import papers_spelling
from probing.wording import listing

MOST_CARDS = 20
"""How many of a result's first dimensions get cards."""
MOST_CORPUS_TEXTS = 100_000


class ScoredWord(Record):
    form: str
    value: str
    activation: float
    """The mean over this form's examples."""


class Spread(Record):
    """One dimension over one value's scored examples."""

    percentiles: list[float]
    """The 5th, 25th, 50th, 75th and 95th."""
    mean: float
    nonzero: float
    """The share of examples on which it is not 0."""


class Snippet(Record):
    """One text with a dimension's activation on each sub-token, or of a long text the part around its peak."""

    tokens: list[str]
    """Joined, they spell the text. A sub-token that only goes on with the same character is empty."""
    activations: list[float]
    text: int
    """Which text, counted from 0."""
    start: int = 0
    rest: int = 0
    """With `start`, how many of its sub-tokens are left out before and after. The model read those too."""
    example: tuple[int, int] | None = None
    """Where the example is a word or a span, its slice of `tokens`."""
    value: str | None = None
    """The example's label."""
    activation: float
    """The example's activation as the probe saw it. In text without labels, the text's highest."""
    rank: int
    """By that activation, from 1 for the highest."""
    picture: str | None = absent()
    """For a picture or a recording, whose name is the only token: a JPEG of it and of where it fires, in base 64."""
    sound: str | None = absent()
    """The part of a recording that is pictured, as MP3 in base 64."""


class Snippets(Record):
    """Texts from across a dimension's range."""

    top: list[Snippet] = []
    middle: list[Snippet] = []
    bottom: list[Snippet] = []
    ranked: int = 0
    """How many examples have a rank."""
    triggers: list[str] = []
    """The sub-tokens on which it is highest in the texts that were read, each with the start of its word."""
    token_fires: float | None = None
    """The share of sub-tokens on which a neuron or a feature is above 0, in a random sample of the texts."""


class StandIn(Record):
    name: str
    correlation: float


class Card(Snippets):
    """What one dimension does. Fields that do not apply, such as those that need labels, are None or empty."""

    name: str

    brief: bool = False
    """Whether it was made from the probe's vectors alone, and so has no sub-tokens, vocabulary or stand-ins."""
    serves: str | None = None
    """The value on which it is highest, judged on train and dev."""
    auroc: float | None = None
    """This dimension's own AUROC on the examples that the result scores, for that value against the rest."""
    aurocs: dict[str, float] = {}
    """The same for every value. Under 0.5, the dimension is low on that value."""
    correlation: float | None = None
    """Spearman's, on those examples, with a label that is a number."""
    is_clear: bool = True
    """Whether that AUROC or correlation is beyond chance, given how many dimensions were tried."""
    by_value: dict[str, Spread] = {}
    rank: tuple[int, int] | None = None
    """For a dimension that was named: its place by that score among all that were searched, and their number."""
    added: float | None = None
    """What it adds to the result's leading score, after the dimensions before it."""
    fires: float | None = None
    """The share of examples on which a neuron or a feature is above 0."""
    highest: list[ScoredWord] = []
    lowest: list[ScoredWord] = []
    """The words or spans at its two ends."""
    elsewhere: Snippets | None = None
    """Its snippets in the request's `card_corpus`."""
    promotes: list[str] = []
    suppresses: list[str] = []
    """With `promotes`, the sub-tokens whose logits it lowers and raises most by the direct path, if beyond chance."""
    stand_ins: list[StandIn] = []
    """The other dimensions that are most correlated with it over the training examples."""
    neuronpedia: str | None = None
    """The address of an SAE feature's page there."""

    @property
    def in_papers(self) -> str | None:
        """A neuron's name with its layer counted from 0."""
        return papers_spelling(self.name)


class CardsSettings(Settings):
    """Show what the dimensions of a stored probe do, or any that are named."""

    result: ResultLocation | None = None
    """A probe's job id, or the folder of its files, or of one of its results."""
    dimensions: list[Name] = Field([], max_length=MOST_CARDS)
    """Show these, as L4.mlp.669 or L3N669. With a result, each is also ranked by how well it alone reads the label."""
    sae: SaeLocation | None = None
    """Without a result, the sparse autoencoder whose features are named."""
    card_corpus: FileLocation | None = None
    """Also show what each dimension does on this text: CoNLL-U, a table, or one text on each line."""
    attributes: list[Name] = Field([], max_length=200)
    """Use only the results for these attributes. Default: all."""
    layers: list[Index] = Field([], max_length=200)
    """Use only the results at these layers. Default: all."""
    dataset: DatasetLocation | None = None
    """Where the probed dataset is now. Default: as its request names it."""
    model: ModelLocation | None = None
    """The model whose dimensions are named, or where the probed one is now."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""

    def title(self) -> str:
        return " · ".join(
            filter(None, ["cards", listing(self.dimensions, 2), last_part(self.result or self.model or "")])
        )

    @model_validator(mode="after")
    def _check_subject(self) -> Self:
        if not (self.result or (self.dimensions and self.model)):
            raise DimprobeError("give a probe's result, or a model and each --dimension", field="result")
        return self


class ResultCards(Record):
    """One result's cards, with what it takes to show them."""

    dataset: str
    model: str
    attribute: str
    place: str
    folder: str
    unit: Unit
    score: str
    """The label of the score to which each card's dimension added."""
    model_labelled: bool
    cards: list[Card]
