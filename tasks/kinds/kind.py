"""What a kind of job must say about itself.

The API imports every kind, so a kind's module imports torch only inside `run`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel

from probing.schema.fields import Input, Settings

if TYPE_CHECKING:
    from tasks.running.workspace import Workspace
    from tasks.tracking.runs import Run

Role = Any
S = TypeVar("S", bound=Settings)
Outcome = TypeVar("Outcome", bound=BaseModel)


@dataclass(frozen=True)
class Finished(Generic[Outcome]):
    """A job that succeeded, as it is handed over for logging."""

    outcome: Outcome
    folder: Path
    """Its artifacts."""
    member_outcomes: list[str | None]
    """For each member, its outcome's JSON if it has one."""


class Kind(ABC, Generic[S, Outcome]):
    settings_model: type[S]
    outcome_model: type[Outcome]
    """If it has a field `run_id`, that is filled in once the job is logged."""
    input_fields: ClassVar[Mapping[str, Role]] = {}
    """Every field that can name a path. One left out here would escape the guards."""
    resumes: ClassVar[bool] = False
    """Whether running the same request again without the service takes up where it stopped."""

    def with_inputs(self, settings: S, replace: Callable[[Input], str]) -> S:
        """The settings, with each thing that they name replaced."""
        return replace_fields(settings, self.input_fields, replace)

    def inputs(self, settings: S) -> list[Input]:
        found: list[Input] = []

        def note(each: Input) -> str:
            found.append(each)
            return each.text

        self.with_inputs(settings, note)
        return found

    def settle(self, settings: S) -> S:
        """The settings to store. Called once, after the guards, so it may look at the inputs."""
        return settings

    def members(self, settings: S) -> list[tuple[str, Settings]]:
        """The kinds and settings of the jobs that must end before this one runs."""
        return []

    @abstractmethod
    def device(self, settings: S) -> str:
        """`cuda` to need a GPU worker, `auto` to prefer one, `cpu` to have no use for one."""

    @abstractmethod
    def title(self, settings: S) -> str:
        """The name of the MLflow run."""

    @abstractmethod
    def run(self, settings: S, workspace: "Workspace") -> Outcome:
        """Do the work. The files left in `workspace.folder` become the job's artifacts."""

    def log_children(self, finished: Finished[Outcome], parent: "Run") -> Outcome:
        """Log any child runs, and return the outcome with their ids. A member's `parent` is its study's."""
        return finished.outcome

    @abstractmethod
    def log(self, finished: Finished[Outcome], run: "Run") -> None:
        """Fill the job's own run, which has its settings already. After a crash this is called again."""


def replace_fields(settings: S, fields: Mapping[str, Role], replace: Callable[[Input], str]) -> S:
    named = {field: text for field in fields if (text := getattr(settings, field)) is not None}
    return settings.model_copy(
        update={field: replace(Input(field, text, fields[field])) for field, text in named.items()}
    )
