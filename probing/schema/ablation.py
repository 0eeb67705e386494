"""The request to ablate a model's dimensions on labelled texts, and its results."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from probing.errors import DimprobeError
from probing.schema.cards import Card
from probing.schema.edits import PatchUnit
from probing.schema.fields import Count, Interval, ModelLocation, Name, Record, ResultLocation, last_part
from probing.schema.names import own_spelling
from probing.schema.probe_request import Component, CorpusSettings, EmbeddingSettings, Layers

AblationRanking = Literal["effect", "probe", "random", "given"]


class AblateSettings(EmbeddingSettings, CorpusSettings):
    """Find the neurons that a model relies on for each value of a label, and ablate them."""

    model_config = ConfigDict(validate_by_name=True)

    model: ModelLocation | None = None  # type: ignore[assignment]
    """A causal or masked language model, or a classifier of pictures or sound. Default: the result's."""
    values: list[Name] = Field([], max_length=50)
    """The values to ablate for; of a number, high, low or a range. Default: all, or the ten commonest."""
    layers: Layers = "all"
    """Layer numbers, 'last' or 'all'. They are ranked together."""
    site: Component | None = None
    """mlp, residual, attention or module:PATH. Default: mlp, or where the dimensions or the SAE are."""
    unit: PatchUnit = "dimension"
    """What is ranked and ablated: single dimensions, or whole attention heads."""
    dimensions: list[Name] = Field([], max_length=200)
    """Also ablate these, in this order, as L4.mlp.669 or L3N669. The texts then need no labels."""
    from_result: ResultLocation | None = Field(None, alias="from")
    """Take the probe's dimensions, and their site, from this result. Default: probe the dataset as `run` does."""
    to: Literal["others", "zero", "mean"] = "others"
    """What a dimension is set to: its mean on the other values, zero, or its mean on all."""
    k: Annotated[Count, Field(le=200)] = 10
    """How many of each ranking to ablate."""
    examples: Annotated[Count, Field(le=5000)] | None = None
    """Held-out examples of the value, and as many of the others. Default: about 1,500 sub-tokens of each."""

    def title(self) -> str:
        return f"ablation · {last_part(self.dataset)} · {last_part(self.model or self.from_result or '')}"

    @model_validator(mode="after")
    def _check_label_type(self) -> Self:
        """Here a number has values too, which are its ranges."""
        if not (self.model or self.from_result):
            raise DimprobeError("give a model, or a result with --from", field="model")
        if self.unit == "head" and (self.sae or self.site not in (None, "attention")):
            raise DimprobeError(
                "heads lie at the site attention; leave out the site and the SAE", field="unit"
            )
        if len(set(map(own_spelling, self.dimensions))) < len(self.dimensions):
            raise DimprobeError("list each once", field="dimensions")
        return self


class AblatedRanking(Record):
    """Entry `t` of a loss is for the first `t + 1` together, on held-out examples, in nats for each sub-token."""

    dimension_names: list[str]
    loss_change: list[float]
    loss_intervals: list[Interval] | None
    other_loss_change: list[float] | None
    """On the other values. None for texts without labels."""
    other_loss_intervals: list[Interval] | None
    estimates: list[float]
    """Each one's own effect on the value's loss, as the gradient estimates it on train."""
    ranks: list[int]
    """Each one's place among all by effect, from 1."""
    aurocs: list[float] | None
    """How well each alone tells the value from the others, on train."""


class HurtToken(Record):
    before: str
    token: str
    loss_change: float


class AblationResult(Record):
    """One value of one attribute."""

    attribute: str
    value: str
    examples: int
    other_examples: int
    loss: float
    """Of the unchanged model on the value's held-out examples."""
    rankings: dict[AblationRanking, AblatedRanking]
    hurt: list[HurtToken]
    """The sub-tokens whose loss rose most when all of the first ranking were ablated."""
    cloud: list[tuple[float, float]] = []
    """The AUROC and the estimated effect of the dimensions that are extreme in either, and of a sample of the rest."""
    cards: list[Card] = []
    """Of the first ranking's leading dimensions, on the held-out texts."""

    @property
    def lead(self) -> AblationRanking:
        return "given" if "given" in self.rankings else "effect"
