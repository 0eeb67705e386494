"""One treebank or one model of a study: a string, or a table that says more."""

from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from probing.errors import DimprobeError
from probing.settings import Index, Location, Name, Settings, parse_settings


class TreebankEntry(Settings):
    treebank: Location
    """As in a probe's request."""
    name: Name | None = None
    """What tables and figures call it. Default: its folder's name, less 'UD_'."""
    language: Name | None = None
    """Language code. Default: from the file names."""
    dev_file: Location | None = None
    test_file: Location | None = None
    skip: Location | None = None
    """Leave this treebank out, and report this reason."""

    @property
    def location(self) -> str:
        return self.treebank

    @property
    def stem(self) -> str:
        """The folder's or the file's name, or the UD name without its release."""
        return PurePath(self.treebank).name.partition("@")[0] or self.treebank

    @property
    def short_name(self) -> str:
        return self.name or self.stem.removeprefix("UD_")[-200:] or self.stem


class ModelEntry(Settings):
    model: Location
    """As in a probe's request. {language} and {treebank} stand for each treebank's language code and
    folder name."""
    name: Name | None = None
    """What tables and figures call it. Default: the last part of the model's name."""
    revision: Name | None = None
    layers: Annotated[list[Index], Field(min_length=1, max_length=200)] | Literal["last", "all"] | None = None
    """Default: the study's."""
    pooling: Literal["mean", "first", "last"] | None = None
    """Default: the study's."""

    @property
    def location(self) -> str:
        return self.model

    @property
    def short_name(self) -> str:
        return self.name or PurePath(self.model).name or self.model


def _from_text(entry: type[Settings], key: str) -> Callable[[Any], Settings]:
    def parse(given: Any) -> Settings:
        try:
            return parse_settings(entry, given if isinstance(given, Mapping | entry) else {key: given})
        except DimprobeError as error:
            raise DimprobeError(f"in an entry, {error}", field=f"{key}s") from None

    return parse


Treebank = Annotated[
    TreebankEntry,
    BeforeValidator(_from_text(TreebankEntry, "treebank"), json_schema_input_type=Location | TreebankEntry),
]
Model = Annotated[
    ModelEntry, BeforeValidator(_from_text(ModelEntry, "model"), json_schema_input_type=Location | ModelEntry)
]
