"""The requests to train a tagger, to score it and to tag with it, and their outcomes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from probing.errors import DimprobeError
from probing.schema.fields import (
    AboutDataset,
    Count,
    DatasetLocation,
    Device,
    FileLocation,
    Flag,
    Index,
    ModelLocation,
    Name,
    Record,
    Seed,
    Settings,
    TaggerLocation,
    last_part,
)

Width = Annotated[Count, Field(le=4096)]
StepSize = Annotated[float, Field(gt=0, le=1, strict=True)]
# Chosen on the dev sentences of Finnish → Hungarian and Spanish → Portuguese.
_MULTILINGUAL = {
    "encoder": "FacebookAI/xlm-roberta-base",
    "encoder_layer": 6,
    "hidden_width": 256,
    "output_layer": "joint",
    "dropout": 0.3,
    "source_size": 1000,
    "epochs": 5,
    "learning_rate": 0.002,
    "table_learning_rate": 0.01,
    "schedule": "linear",
}
_LSTM_OPTIONS = {"character_width", "lstm_width", "lstm_layers"}


class TaggerDesign(Settings):
    """The shape of the model. A trained tagger keeps these beside its weights."""

    architecture: Literal["factor_graph", "baseline"] = "factor_graph"
    """Predict each category in a factor graph, or a whole bundle with one softmax."""
    pairwise: Flag = True
    """Use a factor for each pair of categories within a word."""
    transitions: Flag = True
    """Use a factor for each category between neighbouring words."""
    encoder: ModelLocation | None = None
    """A frozen model to use instead of the LSTMs: anything that a probe takes as its model."""
    encoder_revision: Name | None = None
    """Branch, tag or commit of a Hugging Face encoder."""
    encoder_layer: Index | None = None
    """The frozen encoder's layer. Default: the last."""
    hidden_width: Width | None = None
    """Put a layer of this width over the frozen encoder. It also reads the characters at each word's ends."""
    output_layer: Literal["paper", "joint"] = "paper"
    """'paper' is one for each language, or one in all for the baseline. 'joint' adds the two kinds up."""
    character_width: Width = 128
    """Width of a character's vector."""
    lstm_width: Width = 256
    """Width of each direction of both LSTMs."""
    lstm_layers: Annotated[Count, Field(le=8)] = 2
    """Layers in each of the two LSTMs."""
    dropout: Annotated[float, Field(ge=0, lt=1, strict=True)] = 0.2
    """Dropout between LSTM layers, or on a frozen encoder's vectors and the layer over them."""

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        for field in ("encoder_revision", "encoder_layer", "hidden_width"):
            if self.encoder is None and getattr(self, field) is not None:
                raise DimprobeError("only a frozen encoder has this setting; name an encoder", field=field)
        return self


class TaggerSettings(TaggerDesign):
    """Train a tagger on a large treebank of a related language and a small one of the target."""

    preset: Literal["multilingual", "paper"] = "multilingual"
    """'multilingual' puts the factor graph over frozen XLM-R, and fills the options that it needs. 'paper' is the
    paper's model, with LSTMs, and is implied by an LSTM's option. An explicit option beats either."""
    target: DatasetLocation
    """The treebank of the language to tag: a folder, one file, a UD name, an upload's id, or 'sample'."""
    source: DatasetLocation | None = None
    """The treebank of a related language. Without it, the tagger learns from the target alone."""
    target_size: Count | None = None
    """Train on only the first this many target sentences."""
    source_size: Count | None = None
    """Train on only the first this many source sentences."""
    target_language: Name | None = None
    """The target's language code. Default: from the file names."""
    source_language: Name | None = None
    """The source's language code. Default: from the file names."""
    upsample: Annotated[Count, Field(le=1000)] | None = None
    """Times that an epoch shows each target sentence. Default: about 1000 sentences, 10 times at most."""
    epochs: Annotated[Count, Field(le=1000)] = 10
    """The most passes over the training sentences."""
    patience: Count = 3
    """Stop after this many epochs without a better micro F1 on dev."""
    batch_size: Annotated[Count, Field(le=4096)] = 16
    """Sentences in each step."""
    learning_rate: StepSize = 0.001
    """Adam's step size."""
    table_learning_rate: StepSize | None = None
    """The step size for the pairwise and transition tables. Default: the same."""
    schedule: Literal["constant", "linear"] = "constant"
    """'linear' lowers the step sizes to zero by the last epoch's end."""
    seed: Seed = 0
    """Seed of the first weights, the order of sentences and dropout."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, request: Any) -> Any:
        if not isinstance(request, Mapping):
            return request
        given = request.get("preset")
        preset = given or (
            "paper" if request.keys() & _LSTM_OPTIONS and not request.get("encoder") else "multilingual"
        )
        implied = dict(_MULTILINGUAL) if preset == "multilingual" else {}
        if request.get("encoder") and not given:  # The preset's layer was chosen for XLM-R.
            del implied["encoder_layer"]
        return {**implied, **request, "preset": preset}

    def title(self) -> str:
        return "tagger · " + " → ".join(last_part(each) for each in (self.source, self.target) if each)


class TaggerUse(Settings):
    """What every use of a trained tagger names."""

    tagger: TaggerLocation
    """The tagger's folder, or the id of the job that trained it."""
    language: Name | None = None
    """Which of the tagger's languages the words are in. Default: its target."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""


class EvaluationSettings(AboutDataset, TaggerUse):
    """Score a trained tagger against a treebank's labels."""

    split: Literal["train", "dev", "test"] | None = None
    """The split to score. Default: test, or else dev, or else train."""

    def title(self) -> str:
        return f"tagger's scores · {last_part(self.dataset)}"


class TaggingSettings(TaggerUse):
    """Label the words of one file."""

    file: FileLocation
    """CoNLL-U, or one tokenised sentence per line: a file or an upload's id."""
    format: Literal["auto", "conllu", "text"] = "auto"
    """How to read the file. 'auto' goes by its name and its first lines."""

    def title(self) -> str:
        return f"tagging · {last_part(self.file)}"


CONFIDENT = 0.9
RESULT_FILE = "result.json"
TAGGED_FILE = "tagged.conllu"
SCORE_NAMES = {
    "accuracy": "Accuracy",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "weighted_f1": "Weighted F1",
}


class TaggingScores(Record):
    """Agreement with a treebank's labels. F1 is over category–value pairs other than "absent"."""

    words: int
    accuracy: float
    """The share of words with every category right, absences included."""
    micro_f1: float
    macro_f1: float
    """The plain mean over the pairs that are gold or predicted anywhere."""
    weighted_f1: float
    """The mean weighted by gold frequency, which the authors call macro F1."""
    category_f1: dict[str, float]
    """Micro F1 within each category."""
    new_bundles: int
    """Words whose gold bundle was not in training."""
    new_bundles_right: int
    """Those of them that were tagged right. The baseline can get none."""
    confident_share: float | None = None
    """The share of the predicted labels that have a confidence of 0.9 or more."""
    confident_precision: float | None = None
    """The share of those that are right."""

    def headline(self) -> dict[str, float]:
        return self.model_dump(include=set(SCORE_NAMES))

    def totals(self) -> dict[str, float]:
        """Every figure but those by category."""
        return self.model_dump(exclude={"category_f1"}, exclude_none=True)


class Epoch(Record):
    epoch: int
    """Counted from 1."""
    loss: float
    """The mean over the epoch's steps, in nats per word."""
    seconds: float
    dev: TaggingScores
