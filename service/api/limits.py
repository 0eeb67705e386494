"""How much a request may ask of the server."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from probing.errors import DimprobeError
from probing.schema.fields import Input

MAX_BODY_BYTES = 10**6
MAX_JSON_DEPTH = 16
MAX_UPLOAD_FILES = 500


@dataclass(frozen=True)
class Limits:
    upload_bytes: int
    unpacked_bytes: int
    allowed_models: tuple[str, ...]
    """Names or shell patterns. Empty allows every model."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        models = environment.get("DIMPROBE_ALLOWED_MODELS", "").split(",")
        return cls(
            upload_bytes=_megabytes(environment, "DIMPROBE_MAX_UPLOAD_MB", 1000),
            unpacked_bytes=_megabytes(environment, "DIMPROBE_MAX_UNPACKED_MB", 2000),
            allowed_models=tuple(filter(None, map(str.strip, models))),
        )

    def check_model(self, named: Input) -> None:
        if named.role != "model" or not self.allowed_models:
            return
        model = named.text
        matches = any(fnmatchcase(model, pattern) for pattern in self.allowed_models)
        # A pattern's `*` would match a way back out of the folder that it names.
        if not matches or ".." in model.split("/"):
            raise DimprobeError(
                f"This server does not allow the model {model!r}. It allows: {', '.join(self.allowed_models)}.",
                field=named.field,
            )


def _megabytes(environment: Mapping[str, str], name: str, default: int) -> int:
    text = environment.get(name) or str(default)
    if not text.isdecimal() or int(text) == 0:
        raise DimprobeError(f"{name} is {text!r}. Set it to a whole number of megabytes above 0.")
    return int(text) * 10**6
