"""The requests and results of the jobs that edit a model: patching and steering."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from probing.errors import DimprobeError
from probing.schema.cards import Card
from probing.schema.fields import (
    Count,
    DatasetLocation,
    Device,
    FileLocation,
    Flag,
    Index,
    Interval,
    ModelLocation,
    Name,
    OfOneResult,
    Record,
    ResultLocation,
    Seed,
    last_part,
)
from probing.schema.probe_request import DEFAULT_K, SiteSettings
from probing.wording import in_ranges

Position = Literal["last", "differing", "all"]
Method = Literal["interchange", "ablation"]
PatchUnit = Literal["dimension", "head"]
SCORES = ("recovery", "flipped", "faithfulness")
MOST_PLACED = 30
"""How many of a circuit's first units are placed by position."""


class PatchSettings(SiteSettings):
    """Change some dimensions while the model reads minimal pairs, and see whether its answers follow."""

    model_config = ConfigDict(validate_by_name=True)

    pairs: DatasetLocation
    """JSON Lines or a table, which is split; a folder with a train and a test file; or an upload's id."""
    test_file: FileLocation | None = None
    """The test pairs, when `pairs` is the file of training pairs."""
    prefix_column: Name | None = None
    """The heading of the prefixes. Default: 'prefix', 'clean' or another that is common."""
    other_prefix_column: Name | None = None
    """The heading of the other prefixes. Default: 'other_prefix', 'corrupted' or another that is common."""
    answer_column: Name | None = None
    """The heading of the answers that the prefixes call for. A cell may list several."""
    other_answer_column: Name | None = None
    """The heading of the answers that they are compared with."""
    answer_ids: Flag = False
    """The answers are token ids. A heading that ends in _id or _idx says so too."""
    label_column: Name | None = None
    """The class of each pair's first prefix, for the probe. Default: 'label' or 'case', or else from the answers."""
    add_space: Flag = True
    """An answer is a new word. Turn this off to join it to its prefix as both are written."""
    model: ModelLocation
    """A causal or masked Hugging Face model, or its folder."""
    joint: Flag = False
    """Rank and patch the dimensions of all the requested layers together, which by default is then every layer."""
    unit: PatchUnit = "dimension"
    """What is ranked and patched: single dimensions, or whole attention heads."""
    position: Position | None = None
    """The sub-tokens to patch: the last before the answer (a masked model's mask), those that differ, or all.
    Default: last, and all for two sentences or for layers that are patched together."""
    k: Annotated[Count, Field(le=4096)] = DEFAULT_K
    """How many units of each ranking to patch."""
    from_result: ResultLocation | None = Field(None, alias="from")
    """Take the probe's ranking from this result, a job's id or a folder. Default: fit a probe on the pairs."""
    attribute: Name | None = None
    """Which attribute of that result, if it has several."""
    bootstrap: Annotated[Index, Field(le=100_000)] = 1000
    """Resamples of the test pairs behind each 95% interval. 0 for no intervals."""
    seed: Seed = 0
    """Seed of the split, the random ranking and the resamples."""

    def title(self) -> str:
        return f"patching · {last_part(self.pairs)} · {last_part(self.model)}"

    @model_validator(mode="after")
    def _check_unit(self) -> Self:
        if self.unit == "head" and (self.sae or self.site not in (None, "attention")):
            raise DimprobeError(
                "heads lie at the site attention; leave out the site and the SAE", field="unit"
            )
        return self


class WholeSite(Record):
    """The positive control: every dimension patched."""

    recovery: float
    flipped: float
    recovery_interval: Interval | None
    flipped_interval: Interval | None


class PatchedRanking(Record):
    """Entry `i` of a curve is for the first `i + 1` units, on the test pairs."""

    dimensions: list[int]
    dimension_names: list[str]
    recovery: list[float]
    flipped: list[float]
    recovery_intervals: list[Interval] | None
    flipped_intervals: list[Interval] | None
    nmi: list[float] | None
    """What these dimensions tell a probe of the pairs' classes. None if they have none, and for heads."""
    faithfulness: list[float] | None = None
    """How much of the preference is left when all but these are patched: 0 as with none kept, and 1 as with all."""
    faithfulness_intervals: list[Interval] | None = None
    smallest: dict[str, int | None] = {}
    """How few units reach 0.8 of "recovery" and of "faithfulness". None where all that were tried do not."""


class PatchResult(Record):
    layer: int
    """Where layers are patched together, the deepest."""
    layer_widths: dict[int, int] = {}
    """Where layers are patched together, each one's width. `dimensions` then counts through them, laid end to end."""
    site: str
    unit: PatchUnit = "dimension"
    """What `dimensions` and the widths count."""
    sae_revision: str | None
    width: int
    pairs: int
    """Test pairs."""
    wrong: int
    """Those of them that the unchanged model gets wrong on the first prefix. They are scored with the rest."""
    whole: WholeSite
    rankings: dict[str, PatchedRanking]
    by_position: dict[int, float] = {}
    """Recovery on training pairs with the whole site patched at one sub-token. 0 is `last`, and -1 precedes it."""
    circuit_by_position: list[dict[int, float]] = []
    """Where layers are patched together: each of the first units by effect, with its estimated recovery at each
    position, on training pairs."""
    cards: list[Card] = []
    """Where layers are patched together: of the first dimensions by effect, on the training pairs' texts."""
    warnings: list[str]

    @property
    def also_probed(self) -> list[str] | None:
        """The units by effect that the probe chose too. None without a probe."""
        if "probe" not in self.rankings:
            return None
        chosen = self.rankings["probe"].dimension_names
        return [name for name in self.rankings["effect"].dimension_names if name in chosen]

    @property
    def layer_label(self) -> int | str:
        return in_ranges(self.layer_widths) or self.layer

    @property
    def place(self) -> str:
        site = "SAE features" if self.sae_revision else "heads" if self.unit == "head" else self.site
        return f"{'layers' if self.layer_widths else 'layer'} {self.layer_label}, {site}"


MAX_PROMPTS = 1000
# A rise in loss of more nats than this breaks the text.
_TOLERABLE_LOSS = 0.5

BASIS_FILE = "steering_basis.json"
MAX_GENERATED_TOKENS = 2_000_000
"""The most sub-tokens that one job may generate, over all its methods and strengths."""
COSTS = [0.05, 0.2]
"""Unless strengths are given, each method is run at those that raise the loss by this many nats."""

SteerControl = Literal["selected", "random", "dense"]
SteerMethod = Literal["effect", "instruction", "none", SteerControl]
Toward = Annotated[
    Name, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)
]
SteeringStrength = Annotated[float, Field(ge=-1000, le=1000, strict=True)]


class AimSettings(OfOneResult):
    """Which result's dimensions are moved, and where to."""

    toward: Toward | None = None
    """The value to move toward. For a numeric label, a number, 'high' or 'low'."""
    erase: Flag = False
    """Instead, take the label out: set neurons to their lowest value's mean, and other dimensions to their mean."""

    @model_validator(mode="after")
    def _check_aim(self) -> Self:
        if self.erase == (self.toward is not None):
            raise DimprobeError("give either a value with --toward, or --erase", field="toward")
        return self


class BlockSettings(AimSettings):
    """Steering around a caller's own passes."""

    strength: SteeringStrength = 1.0
    """A multiple of the gap between the value's mean and the others'."""


class SteerSettings(AimSettings):
    """Steer a model toward a value by the neurons that have most effect, beside controls."""

    result: ResultLocation
    """A probe's job id, or the folder of its files, or of one of its results."""
    prompts: FileLocation
    """One prompt on each line, or a table of texts or conversations: a file or an upload's id."""
    text_column: Name | None = None
    """A table's column of prompts. Default: the obvious one."""
    chat: Flag = False
    """Make each prompt the user's turn. That is implied if the prompts or the probe's texts are conversations."""
    strengths: list[SteeringStrength] = Field([], max_length=12)
    """Multiples of the gap between the value's mean and the others'. Default: for each method, those that raise the
    loss by 0.05 and 0.2 nats; to erase, 1."""
    controls: list[SteerControl] = Field(["selected", "random", "dense"], max_length=3)
    """What else to steer by: the probe's dimensions, random ones, and the dense difference of means."""
    instruction: Annotated[str, StringConstraints(min_length=1, max_length=2000)] | None = None
    """For a chat model, also try just putting this before each prompt."""
    max_new_tokens: Annotated[Count, Field(le=1024)] = 30
    """The longest that a generation may be."""
    samples: Annotated[Count, Field(le=100)] = 1
    """Generations for each prompt."""
    temperature: Annotated[float, Field(ge=0, le=10, strict=True)] | None = None
    """0 is greedy. Default: 0 for one sample, and 1 for several."""
    judge: ModelLocation | None = None
    """A Hugging Face text classifier that scores what was written."""
    judge_label: Name | None = None
    """The judge's label to count. Default: the one called like the value."""
    loss_text: FileLocation | None = None
    """Texts on which to measure the rise in loss. Default: some of the probe's test split."""
    dense_layer: Index | None = None
    """The residual layer of the dense mean difference. Default: the one that steers best."""
    dataset: DatasetLocation | None = None
    """Where the probed dataset is now. Default: as its request names it."""
    model: ModelLocation | None = None
    """Where the probed model is now. Default: as the result names it."""
    batch_size: Annotated[Count, Field(le=4096)] = 64
    """Generations made at once."""
    seed: Seed = 0
    """Seed of sampling and of the random dimensions."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""

    @property
    def sweep(self) -> list[float]:
        """The strengths to run at. Empty where they are to be found."""
        return list(dict.fromkeys(self.strengths or ([1.0] if self.erase else [])))

    def title(self) -> str:
        aim = "erased" if self.erase else f"toward {self.toward}"
        return f"steering · {aim[:100]} · {last_part(self.result)}"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.temperature == 0 and self.samples > 1:
            raise DimprobeError("greedy samples are all alike; raise the temperature", field="samples")
        if self.judge_label and not self.judge:
            raise DimprobeError("it needs a judge", field="judge_label")
        return self


class SteerResult(Record):
    """One method at one strength."""

    method: SteerMethod
    strength: float
    loss_change: float
    """The rise in the loss on held-out text, in nats for each sub-token."""
    loss_interval: Interval | None
    judged_share: float | None = None
    """The share of the generations to which the judge gives its label."""
    judged_interval: Interval | None = None
    generations: list[str]
    """What followed each prompt. A prompt's samples are next to each other."""
    judged: list[float] | None = None
    """For each generation, the judge's probability of its label."""


def merit(point: SteerResult, unsteered: SteerResult, settings: SteerSettings) -> tuple[bool, float]:
    """A key that is greatest for the point that moves the text furthest without breaking it."""
    if point.judged_share is None or unsteered.judged_share is None:
        moved: float = sum(map(str.__ne__, point.generations, unsteered.generations))
    else:
        moved = point.judged_share - unsteered.judged_share
        # Unless the judge counts the very value that is aimed at, which way is right is not known.
        is_aimed_at = (
            settings.toward
            and (settings.judge_label or settings.toward).casefold() == settings.toward.casefold()
        )
        moved = (-moved if point.strength < 0 else moved) if is_aimed_at else abs(moved)
    is_tolerable = point.loss_change <= _TOLERABLE_LOSS
    return is_tolerable, moved if is_tolerable else -point.loss_change


class EffectEdit(Record):
    """The dimensions with most effect, and what is done to them."""

    site: str
    sae: str | None
    layer_widths: dict[int, int]
    dimensions: list[int]
    """Counted through those layers, laid end to end."""
    dimension_names: list[str]
    values: list[float]
    """What is added to each at strength 1, or what erasure sets it to."""


class KeptExample(Record):
    """An example in its text, which is as written, a list of words, or a conversation's roles and contents."""

    text: str | list[str] | list[tuple[str, str]]
    place: tuple[int, int] | int
    """Its characters in a text as written, or which word it is."""
    value: int


class SteeringBasis(Record):
    """`steering_basis.json`: what it takes to move a result's own dimensions without its dataset."""

    format_version: Literal[1, 2] = 2
    counts: list[int]
    """Each value's examples in train. For a numeric label, each range's."""
    means: list[list[float]]
    """Each value's mean on the selected dimensions."""
    examples: list[KeptExample] = []
    held_out: list[KeptExample] = []
    """With `examples`, samples of test and of train. Only format 1 has them."""
