"""The request to steer a model while it generates, its outcome, and what a probe's folder keeps for it."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from probing.errors import DimprobeError
from probing.schema.fields import (
    Count,
    Device,
    FileLocation,
    Flag,
    Index,
    Interval,
    ModelLocation,
    Name,
    Record,
    ResultLocation,
    Seed,
    Settings,
    last_part,
)

MAX_PROMPTS = 1000

BASIS_FILE = "steering_basis.json"
MAX_GENERATED_TOKENS = 2_000_000
"""Over all the methods and strengths of one job, whose outcome is one document."""
_SWEEP, _ERASING_SWEEP = (1.0, 2.0, 4.0, 8.0, 16.0), (1.0,)

SteerMethod = Literal["selected", "random", "dense", "none"]
Toward = Annotated[
    Name, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)
]
SteeringStrength = Annotated[float, Field(ge=-1000, le=1000, strict=True)]


class AimSettings(Settings):
    """Which result's dimensions are moved, and where to."""

    toward: Toward | None = None
    """The value to move toward. For a numeric label, a number, 'high' or 'low'."""
    erase: Flag = False
    """Instead, set the dimensions to their mean over all the values."""
    attribute: Name | None = None
    """Which attribute, if the probe has several."""
    layer: Index | None = None
    """Which layer, if the probe has several."""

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
    """Move a probe's dimensions toward a value while its model writes, beside controls."""

    result: ResultLocation
    """A probe's job id, or the folder of its files, or of one of its results."""
    prompts: FileLocation
    """One prompt on each line, or a table of texts or conversations: a file or an upload's id."""
    text_column: Name | None = None
    """A table's column of prompts. Default: the obvious one."""
    chat: Flag = False
    """Make each prompt the user's turn. That is implied if the prompts or the probe's texts are conversations."""
    strengths: list[SteeringStrength] = Field([], max_length=12)
    """Multiples of the gap between the value's mean and the others'. Default: 1, 2, 4, 8 and 16; to erase, 1."""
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
    """The residual layer of the dense mean difference. Default: the probed one, or the middle of several."""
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
        return list(dict.fromkeys(self.strengths or (_ERASING_SWEEP if self.erase else _SWEEP)))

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


class KeptExample(Record):
    """An example in its text, which is as written, a list of words, or a conversation's roles and contents."""

    text: str | list[str] | list[tuple[str, str]]
    place: tuple[int, int] | int
    """Its characters in a text as written, or which word it is."""
    value: int


class SteeringBasis(Record):
    """`steering_basis.json`: all that steering needs of a result's dataset, which may be gone by then."""

    format_version: Literal[1] = 1
    counts: list[int]
    """Each value's examples in train. For a numeric label, each range's."""
    means: list[list[float]] | None
    """Each value's mean on the selected dimensions. None where that has to be computed from `examples`."""
    examples: list[KeptExample]
    """A sample of train, from which the controls get their means."""
    held_out: list[KeptExample]
    """A sample of test, for the loss."""
