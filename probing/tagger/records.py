"""What a tagger stores and reports: the formats of `tagger.json` and of the results. Light: no torch."""

from typing import Literal, Self

from pydantic import model_validator

from probing.results import Record
from probing.settings import Count
from probing.tagger.settings import EvaluationSettings, TaggerDesign, TaggerSettings, TaggingSettings
from probing.tagger.vocabulary import Vocabulary

CARD_FILE = "tagger.json"
WEIGHTS_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
RESULT_FILE = "result.json"
TAGGED_FILE = "tagged.conllu"
SCORE_NAMES = {
    "accuracy": "Accuracy",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "weighted_f1": "Weighted F1",
}


class FrozenModel(Record):
    """The vectors that a tagger with a frozen encoder was trained on."""

    revision: str
    """The model's commit, or a hash of its files."""
    layer: int
    width: Count


class Blueprint(Record):
    """All that it takes to build a tagger, ready for its weights."""

    design: TaggerDesign
    vocabulary: Vocabulary
    frozen: FrozenModel | None = None

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        if (self.frozen is None) != (self.design.encoder is None):
            raise ValueError("a frozen encoder needs both `design.encoder` and `frozen`")
        return self


class TaggerCard(Blueprint):
    """`tagger.json`."""

    format_version: Literal[1] = 1
    weights_sha256: str
    encoder_enclosed: bool = False
    """Whether the frozen encoder is read from a copy in the tagger's own folder."""


class Scores(Record):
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

    def headline(self) -> dict[str, float]:
        return self.model_dump(include=set(SCORE_NAMES))

    def totals(self) -> dict[str, float]:
        """Every figure but those by category."""
        return self.model_dump(exclude={"category_f1"})


class Epoch(Record):
    epoch: int
    """Counted from 1."""
    loss: float
    """The mean over the epoch's steps, in nats per word."""
    seconds: float
    dev: Scores


class TaggerOutcome(Record):
    """What training found: `result.json` beside the model."""

    format_version: Literal[1] = 1
    settings: TaggerSettings
    languages: list[str]
    """The target comes last."""
    data_hash: str
    encoder_revision: str | None
    sentences: dict[str, int]
    """In source, target, dev and test."""
    epochs: list[Epoch]
    best_epoch: int
    """The epoch whose weights were kept."""
    dev: Scores
    test: Scores | None
    """None where the target has no test split."""
    notes: list[str]
    run_id: str | None = None
    """The MLflow run."""

    def scores_by_split(self) -> dict[str, Scores]:
        return {"dev": self.dev, **({"test": self.test} if self.test else {})}


class EvaluationOutcome(Record):
    format_version: Literal[1] = 1
    settings: EvaluationSettings
    language: str
    split: str
    scores: Scores
    notes: list[str]
    run_id: str | None = None
    """The MLflow run."""


class TaggingOutcome(Record):
    format_version: Literal[1] = 1
    settings: TaggingSettings
    language: str
    sentences: int
    words: int
    notes: list[str]
    run_id: str | None = None
    """The MLflow run."""
