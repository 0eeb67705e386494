"""The request to patch a model on minimal pairs, and its outcome."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from probing.errors import DimprobeError
from probing.schema.cards import Card
from probing.schema.fields import (
    Count,
    DatasetLocation,
    FileLocation,
    Flag,
    Index,
    Interval,
    ModelLocation,
    Name,
    Record,
    ResultLocation,
    Seed,
    last_part,
)
from probing.schema.probe_options import DEFAULT_K
from probing.schema.probe_request import SiteSettings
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
        return f"layer{'s' * bool(self.layer_widths)} {self.layer_label}, {site}"
