"""What is recorded of one attribute in one search."""

import json
import shutil
import subprocess
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions, version
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import ConfigDict, Field

from probing import __version__
from probing.schema import migrations
from probing.schema.cards import Card
from probing.schema.curves import Curves, Difference, Intervals, Score
from probing.schema.fields import LabelType, Medium, OptionalScore, Record, Unit, absent, migrating
from probing.schema.probe_request import Pooling, Precision, TextFormat
from probing.wording import in_ranges

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


MASSES = (0.5, 0.9)
"""The share of each value's fitted distribution that its contours enclose."""

Points = list[list[float]]
# A 99% interval is this much wider than a 95% one.
_WIDER = 1.31


class Plane(Record):
    """A sample of the test examples on one or two dimensions, and the probe there."""

    dimensions: list[int]
    names: list[str]
    forms: list[str]
    labels: list[int]
    points: Points
    contours: list[list[Points]]
    """For each of the masses, a line for each value. Empty where none are drawn."""


class Trends(Record):
    """A numeric label: what was predicted of the scored examples, and where test's lie on the leading dimensions."""

    truths: list[float]
    predictions: list[float]
    numbers: list[float]
    activations: Points
    """For each leading dimension, its value on the examples that `numbers` label."""


class Plots(Record):
    planes: list[Plane] = []
    """The two best dimensions, then each pair that was asked for."""
    trends: Trends | None = None


class Undrawn(Record):
    """`undrawn.json`, in which release 0.2 left a probe's figures to be drawn by a background process."""

    format_version: Literal[1] = 1
    plots: dict[str, Plots]
    """By the result's folder."""


@dataclass(frozen=True)
class ValueScores:
    """How well one value is told from the others, on test, with all the selected dimensions."""

    precision: float
    recall: float
    f1: float
    tokens: int


@dataclass(frozen=True)
class TokenScores:
    tokens: list[tuple[str, ...]]
    """Each token's sentence id, position, word and value: equal for two results on the same data."""
    sentences: "NDArray[np.int64]"  # (tokens,) numbers in the corpus; ids need not be unique
    columns: "dict[str, NDArray[Any]]"  # (steps, tokens) each

    @property
    def steps(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def log_probabilities(self) -> "NDArray[np.float64]":
        """Of the true class, in natural logarithms."""
        return self.columns["log_p"]

    @property
    def correct(self) -> "NDArray[np.bool_]":
        return self.columns["correct"] == 1


class Range(Record):
    """About a fifth of a numeric label's examples. Splits, folds and the prefilter are stratified by these."""

    name: str
    low: float
    high: float
    mean: float
    tokens: int


class Control(Record):
    """The same probe on a task or a model from which it should learn little."""

    dimensions: list[int]
    curves: Curves
    intervals: Intervals | None = None
    majority_accuracy: OptionalScore = absent()
    selectivity: list[float]
    """The result's accuracy, or for numbers its R², minus this control's, at each step."""


class Ranking(Record):
    """An order of dimensions, scored by two probes."""

    dimensions: list[int]
    curves: Curves
    """Scored by the request's probe."""
    intervals: Intervals | None = None
    linear_steps: list[int]
    """The numbers of dimensions at which a logistic regression, or for numbers a ridge regression, was fitted."""
    linear_nmi: list[float] = absent(list)
    linear_accuracy: list[float] = absent(list)
    linear_auroc: list[float] = absent(list)
    linear_r2: list[float] = absent(list)
    linear_spearman: list[float] = absent(list)


class Baseline(Record):
    """A rival that selects nothing, on the same examples. It has each headline score by name: `nmi`, `auroc`, …"""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)

    examples: int
    """How many it learnt from."""
    intervals: dict[str, tuple[float, float]] = {}
    differences: dict[str, Difference] = {}
    """The result's score, with all its dimensions, minus this baseline's."""

    @property
    def scores(self) -> dict[str, float]:
        return self.__pydantic_extra__


class Folds(Record):
    """Every example was scored, by a probe that was selected and fitted without its fold."""

    count: int
    examples: int
    recurrence: list[float]
    """For each selected dimension, the share of folds that selected it too."""


class Stability(Record):
    """How often selection on resampled sentences chooses the same dimensions."""

    resamples: int
    frequency: list[float]
    """For each selected dimension, the share of resamples that selected it too."""


class Effect(Record):
    """What one change to the hidden state did to the model's predictions."""

    change: Literal["erase", "shift"]
    """Set to the overall mean, or moved toward another value's mean."""
    dimensions: Literal["selected", "random", "whole"]
    """The whole site is the positive control."""
    other_value: float | None = None
    """Masked models: share of words now predicted as the same lemma with another value."""
    other_word: float | None = None
    """Masked models: share of words now predicted as any other word."""
    loss_change: float | None = None
    """Causal models: mean change in loss, in bits, on the tokens that follow."""
    standard_error: float
    """Of `other_value`, or of `loss_change`."""


class Intervention(Record):
    """What `--intervene` found, in a result from a release that had it."""

    model_kind: Literal["masked", "causal"]
    words: int
    skipped: dict[str, int]
    """Test words that could not be used, by reason."""
    effects: list[Effect]


class SaeUse(Record):
    name: str
    revision: str
    """A hash of its weights and configuration."""
    explained_variance: float | None
    """The share of the site's variance that it reconstructs on this data. None for a transcoder."""


class Software(Record):
    """What computed a result: three versions, `cpu` or `cuda`, and dimprobe's commit."""

    dimprobe: str
    torch: str
    transformers: str
    device: str
    commit: str | None = None
    """Known where dimprobe runs from a clone or was installed from Git. It ends in `-dirty` if files were edited."""

    @classmethod
    @cache
    def here(cls, device: str) -> Self:
        versions = {package: version(package) for package in ("torch", "transformers")}
        return cls(dimprobe=__version__, **versions, device=device, commit=_commit())


def _commit() -> str | None:
    project = Path(__file__).parents[2]
    if (project / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=project, capture_output=True, text=True).stdout.strip() or None
    installed = next(iter(distributions(name="dimprobe")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


class Result(Record):
    """One attribute at one layer, or in a joint search at several."""

    format_version: Literal[3] = 3
    dataset: str
    language: str | None
    model: str
    model_revision: str
    """The model's commit, or a hash of its files."""
    model_file: str | None = None
    """The name of the file of vectors, where `model` is an upload's id."""
    data_hash: str
    test_hash: str | None = None
    """A hash of which examples were in the test split."""
    software: Software | None = None
    """None in results from before it was recorded."""
    unshared_values: dict[str, list[str]] = {}
    """For each attribute of the probe, the values that its study left out because not all its probes have them."""
    model_labelled: bool = False
    """True where the labels came from a tagger or from a model's answers, and not from annotators."""
    unit: Unit = "word"
    """What an example is: a word, a span such as an entity, or a whole text."""
    text_column: str | None = None
    """The heading that the texts had, if they came from a table."""
    attribute: str
    layer: int
    """In a joint search, the deepest of those searched."""
    layer_widths: dict[int, int] = {}
    """In a joint search, each layer's width. `dimensions` then counts through those layers, laid end to end."""
    pooling: Pooling | None = None
    """None in results from before it was recorded here."""
    site: str = "residual"
    sae: SaeUse | None = None
    start_token: bool = False
    """Whether a decoder whose tokenizer adds no start token was given one."""
    text_format: TextFormat = TextFormat()
    medium: Medium = "text"
    precision: Precision = "float32"
    """What the model ran in. Never 'auto'."""
    label_type: LabelType = "class"
    values: list[str]
    """The classes. A numeric label has none."""
    ranges: list[Range] = absent(list)
    """Of a numeric label, from low to high."""
    seed: int | None = None
    split_by: str | None = None
    """None, like `seed`, in results from before it was recorded here."""
    train_share: float = 1.0
    tokens: dict[str, int]
    """Examples in train, dev and test."""
    width: int
    shortlist: int | None = None
    """How many dimensions the prefilter kept. None where all were candidates."""
    constant_dimensions: int
    """Dimensions that never vary over train, and so were never candidates."""

    estimator: str
    fitted: dict[str, float]
    """The estimator's settings as used, given or chosen by cross-validation."""
    dimensions: list[int]
    """In the order selected, counted from 0."""
    dimension_names: list[str]
    """The same, as people call them: L5.mlp.1234, L5.head3.17, L4.sae.2048."""
    curves: Curves
    lower_bounds: bool = False
    """Whether LBNMI and LBA lead its tables and figures."""

    intervals: Intervals | None = None
    is_distorted: bool = False
    """Whether a shift in the values' shares, or a few extreme labels, make NMI or R² mislead."""
    dev_nmi: float | None = None
    """On dev, with all the dimensions of a probe fitted on train alone. Only with several layers, or `dev_score`."""
    dev_r2: OptionalScore = absent()
    """The same, of a numeric label."""
    entropy: OptionalScore = absent()
    """The entropy of the test labels, in bits."""
    majority_accuracy: OptionalScore = absent()
    full_accuracy: float | None
    """The accuracy on all dimensions. None where the estimator is singular there, or only a shortlist was kept."""
    per_value: dict[str, ValueScores] = absent(dict)
    confusion: list[list[int]] = absent(list)
    """Test tokens by true value (rows) and predicted value (columns), in the order of `values`."""
    dimensions_to_reach: dict[str, int | None] = {}
    """How many dimensions reach "50", "90" and "95" per cent of the best NMI or R². None where that is 0."""
    cards: list[Card] = []
    """Of the first dimensions, in order: 20 if the request asked for cards, and otherwise 5 brief ones."""

    folds: Folds | None = None
    """If set, the curves and the other test scores are over every example, each scored in its own fold."""
    baselines: dict[str, Baseline] = {}
    """By name: "dense" sees every dimension that was searched, and "text" only the spelling."""
    controls: dict[str, Control] = {}
    rankings: dict[str, Ranking] = {}
    """By name. Where there are rivals, "greedy" is the result's own order."""
    stability: Stability | None = None
    intervention: Intervention | None = None

    warnings: list[str] = []
    folder: str
    """The folder of this result's files among the request's artifacts."""
    job_id: str | None = None
    """The job that found it."""
    run_id: str | None = None
    """The MLflow child run."""

    _migrate = migrating(migrations.result_2, migrations.result_3)

    @property
    def headlines(self) -> list[Score]:
        """The scores that stand for this result, of which the first leads."""
        return [score.best or score if self.lower_bounds else score for score in self.curves.headlines]

    @property
    def is_above_chance(self) -> bool:
        """Whether the rank score is above chance with the first dimension or with all.

        The first can show a faint label that the others drown. With two looks, each is made at about 99%.
        """
        if not self.intervals:
            return False
        score = self.curves.by_rank
        curve, lows = getattr(self.curves, score.name), getattr(self.intervals.low, score.name)
        return any(
            curve[step] - _WIDER * (curve[step] - lows[step]) > (score.chance or 0) for step in (0, -1)
        )

    @property
    def deciding(self) -> Score:
        """The one score that the verdict quotes and compares: the leading one, unless only the ranks can be trusted."""
        lead = self.curves.lead
        only_ranks = self.is_distorted or (
            self.is_above_chance and self.intervals and self.intervals.low.last <= 0
        )
        return self.curves.by_rank if only_ranks else lead

    @property
    def has_full_cards(self) -> bool:
        return bool(self.cards) and not self.cards[0].brief

    @property
    def model_name(self) -> str:
        return self.model_file or self.model

    @property
    def scored(self) -> int:
        """How many examples are behind the curves."""
        return self.folds.examples if self.folds else self.tokens["test"]

    @property
    def on_dev(self) -> float | None:
        """The leading score on dev."""
        return self.dev_nmi if self.dev_r2 is None else self.dev_r2

    @property
    def strata(self) -> list[str]:
        """What figures set side by side: the values, or a numeric label's ranges."""
        return self.values or [each.name for each in self.ranges]

    @property
    def widths(self) -> dict[int, int]:
        """The width of every layer that was searched."""
        return self.layer_widths or {self.layer: self.width}

    @property
    def dimension_layers(self) -> list[int]:
        """The layer in which each selected dimension lies."""
        layers, ends = list(self.widths), list(accumulate(self.widths.values()))
        return [layers[bisect_right(ends, dimension)] for dimension in self.dimensions]

    @property
    def layer_label(self) -> int | str:
        """For a table: the layer, or the layers of a joint search, as in 1–12."""
        return in_ranges(self.layer_widths) or self.layer

    @property
    def layer_phrase(self) -> str:
        return f"{'layers' if self.layer_widths else 'layer'} {self.layer_label}"

    @property
    def place(self) -> str:
        """The layers and the site, for a title."""
        site = "" if self.site == "residual" and not self.sae else f" {self.site}"
        return f"{self.layer_phrase}{site}{' SAE' if self.sae else ''}"


def leading_curves(results: Iterable[Result]) -> list[str]:
    """The names of the scores that these results lead with. Classes and numbers have different ones."""
    return list(dict.fromkeys(result.headlines[0].name for result in results))


def listed(results: Iterable[Result]) -> str:
    """The results' attributes and layers, for a message."""
    return ", ".join(f"{result.attribute} at {result.layer_phrase}" for result in results) or "none"
