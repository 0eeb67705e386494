"""How much a request may ask of the server, and reading its body within that."""

import json
from collections import Counter
from fnmatch import fnmatchcase
from typing import Annotated, Any

from flask import request
from pydantic import PositiveInt, field_validator
from pydantic_settings import NoDecode
from werkzeug.exceptions import RequestEntityTooLarge

from probing.errors import DimprobeError
from probing.io.environment import Variables
from probing.schema.fields import Input, Role
from service.api.problems import Refusal

MAX_BODY_BYTES = 10**6
MAX_JSON_DEPTH = 16
MAX_UPLOAD_FILES = 500


class Limits(Variables):
    max_upload_mb: PositiveInt = 1000
    max_unpacked_mb: PositiveInt = 2000
    max_inspect_mb: PositiveInt = 32
    allowed_models: Annotated[tuple[str, ...], NoDecode] = ()
    """Names or shell patterns. Empty allows every model."""

    @field_validator("allowed_models", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        return list(filter(None, map(str.strip, given.split(",")))) if isinstance(given, str) else given

    def check_model(self, named: Input) -> None:
        if named.role not in (Role.MODEL, Role.SAE) or not self.allowed_models:
            return
        model = named.text
        matches = any(fnmatchcase(model, pattern) for pattern in self.allowed_models)
        # A pattern's `*` would match a way back out of the folder that it names.
        if not matches or ".." in model.split("/"):
            raise DimprobeError(
                f"This server does not allow the model {model!r}. It allows: {', '.join(self.allowed_models)}.",
                field=named.field,
            )


def read_json() -> Any:
    if not request.is_json:
        raise Refusal(415, "Send JSON, with 'Content-Type: application/json'.", field="Content-Type")
    too_large = Refusal(413, f"A request holds at most {MAX_BODY_BYTES:,} bytes. Upload data to /datasets.")
    # One byte more, since a body of no stated length is cut at the limit and not refused.
    request.max_content_length = MAX_BODY_BYTES + 1
    try:
        body = request.get_data()
    except RequestEntityTooLarge:
        raise too_large from None
    if len(body) > MAX_BODY_BYTES:
        raise too_large
    too_deep = DimprobeError(f"The JSON is more than {MAX_JSON_DEPTH} levels deep. No request needs that.")
    try:
        document = json.loads(body, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except DimprobeError:
        raise
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None
    if _is_too_deep(document):
        raise too_deep
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise DimprobeError(f"{name}: given twice. Give it once.", field=name)
    return members


def _is_too_deep(value: Any, levels_left: int = MAX_JSON_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels_left == 0 or any(_is_too_deep(child, levels_left - 1) for child in children)
