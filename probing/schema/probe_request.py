"""The request for a probe, and its presets."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    StringConstraints,
    model_validator,
)

from probing.errors import DimprobeError
from probing.schema.fields import (
    AboutDataset,
    Count,
    Device,
    FileLocation,
    Flag,
    Index,
    LabelType,
    ModelLocation,
    Name,
    Record,
    SaeLocation,
    Seed,
    Settings,
    Strength,
    TaggerLocation,
    TextColumn,
    absent,
    last_part,
)
from probing.schema.migrations import REMOVED_ESTIMATORS

Estimator = Literal["blend", "map", "mle"]
Criterion = Literal["likelihood", "mi", "accuracy"]
Engine = Literal["auto", "numba", "torch", "triton"]

DEFAULT_ESTIMATOR: Estimator = "blend"
DEFAULT_K = 50
_PRIOR_USERS = {"prior_strength": ("blend",), "prior_dof": ("map",)}


def refuse_removed_estimator(name: Any) -> Any:
    if name in REMOVED_ESTIMATORS:
        raise DimprobeError(
            f"The estimator {name} was removed. Use blend, which scores at least as well.", field="estimator"
        )
    return name


EstimatorField = Annotated[Estimator, BeforeValidator(refuse_removed_estimator)]


@dataclass(frozen=True)
class ProbeOptions:
    k: int = DEFAULT_K
    estimator: Estimator = DEFAULT_ESTIMATOR
    diagonal: bool = False
    prior_strength: float | None = None
    prior_dof: float | None = None
    criterion: Criterion = "likelihood"
    engine: Engine = "auto"
    device: str = "auto"
    imitate: bool = False
    """Whether `blend` may imitate a dense probe where labels are noisy. """

    @property
    def learns_from_dev(self) -> bool:
        """Whether the probe learns from train and dev together, so that no dev split is needed."""
        return self.estimator == "blend"

    @property
    def parameters(self) -> dict[str, Any]:
        """These options as the arguments of a `DimensionProbe`, which has no `imitate`."""
        return {name: value for name, value in vars(self).items() if name != "imitate"}

    def __post_init__(self) -> None:
        if isinstance(self.k, bool) or not isinstance(self.k, Integral) or self.k < 1:
            raise DimprobeError(f"k must be a whole number of at least 1, not {self.k!r}.", field="k")
        refuse_removed_estimator(self.estimator)
        for field, choices in (("estimator", Estimator), ("criterion", Criterion), ("engine", Engine)):
            if getattr(self, field) not in get_args(choices):
                listed = ", ".join(get_args(choices))
                raise DimprobeError(
                    f"Unknown {field} {getattr(self, field)!r}. Choose from: {listed}.", field=field
                )
        for field, users in _PRIOR_USERS.items():
            value = getattr(self, field)
            if value is None:
                continue
            if self.estimator not in users:
                raise DimprobeError(
                    f"The {self.estimator} estimator has no {field}. It is a setting of: {', '.join(users)}.",
                    field=field,
                )
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise DimprobeError(f"{field} must be a positive number, not {value!r}.", field=field)


MBERT = "google-bert/bert-base-multilingual-cased"
MIN_EXAMPLES = 3
PINNED_DATE = "2025-01-01"
PRESETS: dict[str, dict[str, object]] = {
    "paper": {
        "schema": "unimorph",
        "estimator": "map",
        "long_sentences": "drop",
        "drop_as_mbert": True,
        "lower_bounds": True,
    },
    "neurons": {
        "site": "mlp",
        "layers": "all",
        "joint": True,
        "k": 20,
        "imitate": True,
        "folds": "auto",
        "cards": True,
        "baselines": ["dense", "text"],
    },
}


def names_a_place(request: Mapping[str, Any]) -> bool:
    return any(request.get(field) is not None for field in ("layers", "site", "sae"))


def with_implied(request: Any, default_preset: str | None = "neurons") -> Any:
    """A request with the choices that its preset and its other fields imply, wherever it makes none itself."""
    if not isinstance(request, Mapping):
        return request
    if request.get("preset") is None and default_preset and not names_a_place(request):
        request = {name: value for name, value in request.items() if name not in ("layers", "site")}
        request["preset"] = default_preset
    implied = dict(PRESETS.get(str(request.get("preset")), {}))
    if request.get("joint") is True:
        implied["layers"] = "all"
    if request.get("card_corpus"):
        implied["cards"] = True
    if request.get("sae"):  # An SAE knows its own site.
        implied.pop("site", None)
    return {**implied, **request}


def _known_component(site: str) -> str:
    if not re.fullmatch(r"residual|mlp|experts|attention|module:[\w.*]+", site):
        raise DimprobeError(
            "should be residual, mlp, experts, attention or module:PATH, such as module:layers.3.mlp"
        )
    return site


Layers = Annotated[list[Index], Field(min_length=1, max_length=200)] | Literal["last", "all"]
Pooling = Literal["mean", "first", "last", "max"]
VectorsType = Literal["float32", "float16"]
Component = Annotated[Name, AfterValidator(_known_component)]
Dimension = Index | Name
"""Its number, or its printed name."""
Precision = Literal["auto", "float32", "tf32", "bfloat16", "float16"]
Speaker = Literal["all", "user", "assistant", "template"]
TemplateOptions = dict[
    Annotated[str, StringConstraints(max_length=50, pattern=r"^[a-z]\w*$")], StrictBool | StrictInt | Name
]


class TextFormat(Record):
    """How a text becomes a model's input. The first four fields are those of a request."""

    chat: bool = False
    tokens: Speaker = "all"
    special_tokens: bool = False
    template_options: TemplateOptions = absent(dict)
    date: str | None = absent()
    """The day that a chat template is told it is."""
    template: str | None = None
    """Where the texts are conversations, a hash of the chat template's file, or "" if it has none of its own."""


class CorpusSettings(AboutDataset):
    """Which examples are read, and how they are labelled and split."""

    dev_file: FileLocation | None = None
    """The dev split, when the dataset is a single train file."""
    test_file: FileLocation | None = None
    """The test split, when the dataset is a single train file."""
    text_column: TextColumn = None
    """A table's column of texts, words or files, by heading or number. Several are joined. Default: the obvious."""
    label_columns: list[Name] = Field([], max_length=200)
    """A table's columns of labels, each an attribute. Default: the obvious ones."""
    label_type: LabelType | None = None
    """Whether a table's labels are classes or numbers. Default: numbers only where there are many decimals."""
    group_column: Name | None = None
    """Rows that agree in this column stay in one split and one fold."""
    split_column: Name | None = None
    """The column that says train, dev or test. Default: one headed 'split'."""
    entities: Flag = False
    """With BIO tags, probe whole entities instead of their words."""
    spans: Flag = True
    """Read a table's start and end as offsets of characters. Turn it off where they are times or the like."""
    language: Name | None = None
    """Language code, for the unimorph schema's conventions. Default: from the file names."""
    # pydantic's BaseModel already has an attribute called `schema`.
    label_schema: Literal["ud", "unimorph"] = Field("ud", alias="schema")
    """UD's own features, or the paper's UniMorph labels."""
    attributes: list[Name] = Field([], max_length=200)
    """Attributes to probe, in any letter case. Default: every eligible feature."""
    values: list[Name] = Field([], max_length=1000)
    """Probe only these values. Default: every eligible one."""
    missing_attributes: Literal["fail", "skip"] = "fail"
    """What to do about a named attribute that the dataset lacks, or that is not eligible."""
    pos: list[Name] = Field([], max_length=50)
    """Keep only words with these parts of speech."""
    min_types: Count = 100
    """Keep a value of words only if each split has this many distinct forms with it."""
    min_examples: Count = MIN_EXAMPLES
    """The same for texts and spans. At its default, a lower min_types counts instead."""
    split_by: Literal["treebank", "lemma", "form"] = "treebank"
    """Keep the dataset's splits, or deal its words anew so that no lemma, or no form, is in two splits."""
    seed: Seed = 0
    """Seed of everything random: splits, controls and resamples."""

    @model_validator(mode="after")
    def _check_label_type(self) -> Self:
        if self.label_type == "number" and self.values:
            raise DimprobeError("values are classes, and numbers have none: leave them out", field="values")
        return self


class SiteSettings(Settings):
    """Which model, and where in it."""

    model: ModelLocation = MBERT
    """A Hugging Face model or folder, a fastText or GloVe file, fasttext:LANG, a file of precomputed
    vectors, or tagger:FOLDER."""
    revision: Name | None = None
    """Branch, tag or commit of a Hugging Face model."""
    layers: Layers = "last"
    """Layer numbers, 'last' or 'all'. Layer 0 is the embeddings, and layer n is block n. A probe that names no
    layer, site or SAE searches all MLP neurons."""
    site: Component | None = None
    """Where in a layer to look: residual, mlp (its neurons), experts (theirs), attention (the heads' outputs) or
    module:PATH, with * for each block's number. With a layer alone it is residual, and with an SAE, its own."""
    sae: SaeLocation | None = None
    """Probe the features of this sparse autoencoder: a folder, an upload's id, ORG/REPO or ORG/REPO:FOLDER."""
    start_token: Flag = True
    """Give a decoder its start token where its tokenizer adds none, as GPT-2's and Pythia's do not."""
    chat: Flag = False
    """Put each text through the model's chat template as the user's turn, followed by the prompt to answer."""
    template_options: TemplateOptions = Field({}, max_length=20)
    """Options of the chat template, such as enable_thinking."""
    special_tokens: Flag = False
    """Read a special token that a plain text spells out, such as <|im_start|>, as that token. That is
    implied where most texts begin with one."""
    precision: Precision = "auto"
    """The model's weights and arithmetic. 'auto' is float32 on a CPU, and the checkpoint's own type on a GPU. A
    lower one is faster, and can change which dimensions are selected."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""

    def text_format(self) -> TextFormat:
        return TextFormat(**self.model_dump(include={*TextFormat.model_fields}))


class EmbeddingSettings(SiteSettings):
    """Which vectors stand for the words."""

    pooling: Pooling = "mean"
    """How a word's sub-tokens become one vector."""
    tokens: Speaker = "all"
    """Whose messages in a conversation are pooled. 'template' is every sub-token, the template's own too."""
    long_sentences: Literal["window", "drop"] = "window"
    """Embed a sentence that is too long for the model in overlapping windows, or leave it out."""

    drop_as_mbert: Flag = False
    """Where long sentences are dropped, also drop those too long for mBERT, as the paper does for every model."""
    vectors_type: VectorsType = "float32"
    """float16 halves the space that vectors take."""


class ProbeSettings(EmbeddingSettings, CorpusSettings):
    """A probe of one dataset with one model: its estimator, and its checks."""

    preset: Literal["paper", "neurons"] | None = None
    """'neurons' selects 20 from all the model's MLP neurons, with both baselines and cards. It is the default unless
    a layer, a site or an SAE is named. 'paper' is the original method. An explicit option beats either."""
    joint: Flag = False
    """Select from all the requested layers together, which by default is then every layer."""
    labels_from: TaggerLocation | None = None
    """Take the labels from this trained tagger instead of the dataset."""
    min_confidence: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.9
    """With labels from a tagger, use only labels at least this probable."""
    train_share: Annotated[float, Field(gt=0, le=1, strict=True)] = 1.0
    """Learn from this share of the train and dev sentences, drawn with the seed. Test stays whole."""

    k: Annotated[Count, Field(le=4096)] = DEFAULT_K
    """How many dimensions to select."""
    estimator: EstimatorField = DEFAULT_ESTIMATOR
    """How each value's distribution is estimated."""
    diagonal: Flag = False
    """Ignore covariance between dimensions."""

    imitate: Flag = False
    """Where labels are noisy, let blend select against a dense probe's outputs instead."""
    prior_strength: Strength | None = None
    """m, the weight in examples of the covariance that the values share. Only for blend."""
    prior_dof: Strength | None = None
    """ν₀, the degrees of freedom of the map estimator's prior. Default: the width plus 2."""
    criterion: Criterion = "likelihood"
    """The held-out score that selection maximises."""
    engine: Engine = "auto"
    """Which implementation scores the candidates. All give the same result."""

    bootstrap: Annotated[Index, Field(le=100_000)] = 1000
    """Resamples of the test sentences behind each curve's 95% interval. 0 for no intervals."""

    lower_bounds: Flag = False
    """Lead with the paper's LBNMI and LBA, the running maxima of NMI and accuracy."""
    folds: Annotated[Index, Field(le=20)] | Literal["auto"] | None = None
    """Score every example, selecting again without each of this many folds. 'auto' takes 5 where dimprobe would draw
    a test split of under 200 examples."""
    baselines: list[Literal["dense", "text"]] = Field([], max_length=2)
    """Also score a linear probe on the whole vector, or with no model on spelling, pixels or spectra."""
    stability: Annotated[Index, Field(le=1000)] = 0
    """Select again on this many resamples, and count how often each dimension comes back."""
    dev_score: Flag = False
    """Also score on dev a probe fitted on train alone. With several layers that is always done, to choose one."""
    controls: list[Literal["random_labels", "untrained"]] = Field([], max_length=2)
    """Also probe a fixed random label per word type, or an untrained model of the same shape."""
    rankings: list[Literal["random", "probeless", "linear", "rotation", "one_vs_rest"]] = Field(
        [], max_length=5
    )
    """Rival rankings of the dimensions, each scored by this probe and by a logistic regression."""
    given_dimensions: list[Dimension] = Field([], max_length=4096)
    """A ranking of your own, by number or by name (L9.mlp.642), scored like the rivals."""
    plot_pairs: list[tuple[Dimension, Dimension]] = Field([], max_length=20)
    """Further pairs of dimensions to plot, by number or by name."""
    cards: Flag = False
    """Show what each of the first 20 dimensions responds to, and the vocabulary that it promotes."""
    card_corpus: FileLocation | None = None
    """Also show on the cards what each does on this text: CoNLL-U, a table, or one text on each line."""

    def title(self) -> str:
        return f"{last_part(self.dataset)} · {last_part(self.model)}"

    def probe_options(self) -> ProbeOptions:
        return ProbeOptions(**{option.name: getattr(self, option.name) for option in fields(ProbeOptions)})

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, request: Any) -> Any:
        return with_implied(request)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.probe_options()
        if self.card_corpus and not self.cards:
            raise DimprobeError("this text is for cards, which are turned off", field="card_corpus")
        if self.folds == 1:
            raise DimprobeError("give at least 2, or 0 for none", field="folds")
        if len(set(self.given_dimensions)) < len(self.given_dimensions):
            raise DimprobeError("list each dimension once", field="given_dimensions")
        if any(first == second for first, second in self.plot_pairs):
            raise DimprobeError("each pair needs two different dimensions", field="plot_pairs")
        return self
