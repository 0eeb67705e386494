"""Giving a function the fields of a request as documented arguments, so that each option is written once."""

import inspect
import keyword
import operator
from collections.abc import Callable, Collection
from functools import reduce
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from probing.schema.fields import Settings
from probing.schema.probe_request import PRESETS

Function = TypeVar("Function", bound=Callable[..., Any])


def takes(*models: type[Settings], without: Collection[str] = ()) -> Callable[[Function], Function]:
    """Show the models' fields in place of a function's `**options`, in its signature and under its `Args:`.

    Editors that do not run code read the same from `__init__.pyi`, which `make stubs` writes.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = {
            name: each for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD
        }
        lines = [inspect.cleandoc(function.__doc__ or "")]
        fields = {name: info for model in models for name, info in model.model_fields.items()}
        for name, info in fields.items():
            # `from` is a field's name over HTTP, but cannot be an argument's.
            name = info.alias if info.alias and not keyword.iskeyword(info.alias) else name
            if name not in parameters and name not in without:
                default = None if info.is_required() else info.default
                if "preset" in fields and name in PRESETS["neurons"]:
                    default = ...  # It depends on the preset, so no one value would be true.
                parameters[name] = inspect.Parameter(
                    name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=default,
                    annotation=_unconstrained(info.annotation),
                )
                lines.append(f"    {name}: {' '.join((info.description or '').split())}")
        function.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


def _unconstrained(annotation: Any) -> Any:
    """The plain type, without pydantic's constraints. An entry of a study is a name or a table."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _unconstrained(parts[0])
    if origin in (Union, UnionType):
        return reduce(operator.or_, map(_unconstrained, parts))
    if origin in (list, tuple, dict):
        return origin[tuple(map(_unconstrained, parts))]
    is_entry = isinstance(annotation, type) and issubclass(annotation, Settings)
    return str | dict[str, Any] if is_entry else annotation
