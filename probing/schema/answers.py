"""The request to label questions by what a model answers."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from probing.errors import DimprobeError
from probing.schema.fields import (
    Count,
    DatasetLocation,
    Device,
    ModelLocation,
    Name,
    Seed,
    Settings,
    last_part,
)
from probing.schema.probe_request import Precision, TemplateOptions

MAX_QUESTIONS = 20_000


class AnswerSettings(Settings):
    """Put questions to a model, and label each by what it answers."""

    questions: DatasetLocation
    """A table of questions or conversations, or one question on each line."""
    model: ModelLocation
    """A causal Hugging Face model. If it has a chat template, each question is the user's turn."""
    text_column: Name | None = None
    """The column of questions. Default: the obvious one."""
    answer_column: Name | None = None
    """The column of accepted answers: one, a list, or several parted by |. The labels are then right and wrong."""
    judge: ModelLocation | None = None
    """Instead, a Hugging Face text classifier, whose label for the reply is the question's."""
    samples: Annotated[Count, Field(le=100)] = 3
    """Replies to each question. One whose replies get different labels is left out."""
    temperature: Annotated[float, Field(ge=0, le=10, strict=True)] | None = None
    """0 is greedy. Default: 0 for one sample, and 0.5 for several."""
    max_new_tokens: Annotated[Count, Field(le=1024)] = 24
    """The longest that a reply may be."""
    template_options: TemplateOptions = Field({}, max_length=20)
    """Options of the chat template, such as enable_thinking."""
    batch_size: Annotated[Count, Field(le=4096)] = 64
    """Replies made at once."""
    seed: Seed = 0
    """Seed of sampling."""
    precision: Precision = "auto"
    """The model's weights and arithmetic."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""

    @property
    def sampling(self) -> float:
        """The temperature in force."""
        if self.temperature is None:
            return 0.5 if self.samples > 1 else 0
        return self.temperature

    def title(self) -> str:
        return f"answers · {last_part(self.questions)} · {last_part(self.model)}"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.answer_column) == bool(self.judge):
            raise DimprobeError("give either --answer-column or --judge", field="answer_column")
        if self.temperature == 0 and self.samples > 1:
            raise DimprobeError("greedy samples are all alike; raise the temperature", field="samples")
        return self
