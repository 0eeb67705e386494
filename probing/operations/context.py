"""What an operation is given to run with: its models, its data and its progress."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probing.data.inputs import Inputs, Spans
from probing.data.reading import (
    data_of,
    inputs_in_list,
    read_table_files,
    spans_in_file,
    spans_in_tables,
)
from probing.data.sources import Files, find_files, paths_of, suffix_of
from probing.data.tables.formats import TABLE_SUFFIXES, Tables, are_tables, tables_in_memory
from probing.data.tables.roles import Choices, TextColumns
from probing.encoders.encoder import Encoder, FileEncoder
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.transformer import Transformer
from probing.encoders.naming import CHOICES, anchored, as_typed, fasttext_file, parse_source
from probing.encoders.precomputed import ArrayFile, NeuroxFile
from probing.encoders.sae.files import sae_as_typed
from probing.encoders.static import FastText, OfficialFastText, WordList
from probing.errors import DimprobeError
from probing.progress import Progress, no_progress, progress_bar
from probing.schema.fields import (
    IN_MEMORY,
    AnySettings,
    Input,
    Role,
    Settings,
    Unit,
    advising_on,
    as_json,
    parse_settings,
)
from probing.schema.probe_request import CorpusSettings, ProbeSettings

if TYPE_CHECKING:
    from probing.outcomes.base import Outcome
    from probing.outcomes.probe import ProbeOutcome
    from probing.studies.request import StudySettings


_TAKE_OBJECTS = {
    "result",
    "from_result",
    "file",
    "card_corpus",
    "prompts",
    "loss_text",
    "texts",
    "calibration",
}

_FILES: dict[str, type[FileEncoder]] = {
    "fasttext": FastText,
    "word_list": WordList,
    "array": ArrayFile,
    "neurox": NeuroxFile,
}


@dataclass
class Context:
    """The context of a call from Python. A job's `Workspace` extends it with uploads, checkpoints and other jobs."""

    device: str = "auto"
    allow_pickle: bool = False
    progress: Progress = no_progress
    in_memory: dict[str, Any] = field(default_factory=dict)
    """The models, tables, texts and outcomes that the caller passed as objects, by the names that stand for them."""
    substitute: str | None = None
    """The model to use in place of the one that a stored result names."""

    job_id: str | None = None
    """None for a call from Python."""

    def open(
        self,
        model: str,
        revision: str | None = None,
        **recipe: Any,
    ) -> Encoder:
        """The one place where a model's name chooses a class. `recipe` holds a transformer's options."""
        source = parse_source(model)
        if revision is not None and not source.on_hub:
            raise DimprobeError(
                f"Only a model on the Hugging Face Hub has revisions. Leave it out for {source.name}.",
                field="revision",
            )
        if model in self.in_memory:
            return Transformer(self.in_memory[model], device=self.device, **recipe)
        if source.kind == "transformer":
            return Transformer(Checkpoint(source, revision, self.allow_pickle), device=self.device, **recipe)
        if source.path is None:
            return OfficialFastText(fasttext_file(source.name), source.name, self.progress)
        if source.kind == "tagger":
            from probing.tagger.network import TaggerStates  # noqa: PLC0415

            return TaggerStates(source.path, self.device)
        if not os.path.isfile(source.path):  # noqa: PTH113 (never raises)
            raise DimprobeError(f"There is no file {source.path}. {CHOICES}", field="model")
        return _FILES[source.kind](source.path)

    def tables(self, location: str) -> Tables | None:
        """The dataset's tables if it is in memory, and otherwise None."""
        return self.in_memory.get(location)

    def data_of(self, request: CorpusSettings) -> tuple[Files, Tables | None]:
        """The files of the request's dataset; or its tables, if it is in memory or its names give the labels."""
        tables = self.tables(request.dataset)
        return ({}, tables) if tables else data_of(request, self.progress)

    def texts(self, location: str, unit: Unit, column: TextColumns = None, usual: str | None = None) -> Spans:
        """`inputs`, for work that only text allows."""
        return self.inputs(location, unit, column, usual).as_texts()

    def inputs(
        self, location: str, unit: Unit, column: TextColumns = None, usual: str | None = None
    ) -> Inputs:
        """Examples without labels. `column` is the heading that was asked for, and `usual` the one to try otherwise."""
        if location not in self.in_memory:
            return spans_in_file(location, unit, column, usual)
        if tables := self.tables_of(location):
            return spans_in_tables(tables, unit, column, usual)
        return inputs_in_list(self.in_memory[location], unit)

    def tables_of(self, location: str) -> Tables:
        """The tables that `texts` reads. There are none for a list of texts, or a file with one on each line."""
        if location in self.in_memory:
            given = self.in_memory[location]
            if are_tables(given):  # A dataset's are read as soon as it is given.
                return given
            return tables_in_memory(given) if hasattr(given, "columns") or hasattr(given, "features") else {}
        files = find_files(location)
        is_table = suffix_of(paths_of(files)[0]) in {*TABLE_SUFFIXES, "tsv"}
        return read_table_files(files, Choices(), no_progress) if is_table else {}

    def locate(self, named: Input) -> str:
        """Where this machine finds an input. Pass this method to `Settings.with_inputs`."""
        return named.text

    def upload_name(self, text: str) -> str | None:
        """What the user called this upload. None if `text` is not an upload's id."""
        return None

    def request_of(self, result: str) -> ProbeSettings | None:
        """The request of a stored probe, if `result` is a job's id."""
        return None

    def parent_study(self) -> "tuple[str, StudySettings] | None":
        """The id and the request of the study that this job belongs to."""
        return None

    def member_outcomes(self) -> "list[ProbeOutcome | DimprobeError] | None":
        """How each of a study's probes ended, where they ran as jobs of their own."""
        return None

    def announce(self, outcome: "Outcome") -> None:
        """Hand over the answer as soon as it is known, though work such as drawing may remain."""

    def restore_checkpoint(self) -> Path | None:
        """The folder with what an earlier attempt saved."""
        return None

    def offer_checkpoint(self, write: Callable[[Path], object]) -> bool:
        """If a checkpoint is due, have `write` add to it. Returns whether that was done."""
        return False

    def hold_model(self, model: Any, tokenizer: Any) -> str:
        """The name by which a request is to give a Python caller's model, which may be in memory."""
        if not isinstance(model, str | os.PathLike):
            from probing.encoders.hf.borrowed import BorrowedModel  # noqa: PLC0415 (torch)

            borrowed = BorrowedModel(model, tokenizer)
            self.in_memory[borrowed.name] = borrowed
            return borrowed.name
        if tokenizer is not None:
            raise DimprobeError(
                f"{model} comes with its own tokenizer. Leave it out, or pass the model in memory too.",
                field="tokenizer",
            )
        return anchored(as_typed(os.fspath(model)))

    @contextmanager
    def python_call(
        self, kind: type[AnySettings], fields: Mapping[str, Any], quiet: bool
    ) -> Iterator[AnySettings]:
        """The request that a Python caller's arguments make. Progress gets a bar, and errors name arguments."""
        with progress_bar(quiet) as self.progress, advising_on(kind):
            named = {
                name: self._named(name, role, fields[name])
                for name, role in kind.roles().items()
                if name in fields
            }
            if named.get("dataset", "") in self.in_memory and (
                extra := fields.keys() & {"dev_file", "test_file"}
            ):
                raise DimprobeError('For splits in memory, give {"train": …, "test": …}.', field=min(extra))
            given = {name: _listed(kind, name, value) for name, value in as_json({**fields, **named}).items()}
            request = with_folders_anchored(parse_settings(kind, given))
            self.device = getattr(request, "device", self.device)
            yield request

    def _named(self, option: str, role: Role, given: Any) -> Any:
        """A name for an object that stands where a request takes a path."""
        if given is None or isinstance(given, str | os.PathLike):
            return given
        if role is Role.DATASET:
            name, given = f"{type(given).__name__}{IN_MEMORY}", tables_in_memory(given)
            while name in self.in_memory:  # A probe's own dataset may still be held.
                name = f"another {name}"
        elif option in _TAKE_OBJECTS:
            name = f"{option}{IN_MEMORY}"
        else:
            return given
        self.in_memory[name] = given
        return name


def _listed(kind: type[Settings], option: str, value: Any) -> Any:
    """The value as a list if the option takes one, as in `layers=4`. "last" and "all" stay as they are."""
    if option == "layers":
        return [value] if isinstance(value, int) else value
    takes_list = option in kind.model_fields and isinstance(kind.model_fields[option].default, list)
    return [value] if takes_list and isinstance(value, str | int | float) else value


def with_folders_anchored(request: AnySettings) -> AnySettings:
    """A model's or an SAE's folder here gets its absolute path, so that it is not taken for a Hugging Face name."""
    anchors = {Role.MODEL: as_typed, Role.MODEL_PATTERN: as_typed, Role.SAE: sae_as_typed}
    return request.with_inputs(lambda named: anchors.get(named.role, str)(named.text))
