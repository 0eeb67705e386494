"""Command-line options, generated from the models that validate a request."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from probing.schema.fields import Settings
from probing.schema.probe_request import PRESETS, ProbeSettings, refuse_removed_estimator

Command = TypeVar("Command", bound=Callable[..., Any])

# A list is given by repeating its option, which reads better in the singular.
_SINGULAR = {
    "attributes",
    "baselines",
    "controls",
    "dimensions",
    "given_dimensions",
    "label_columns",
    "layers",
    "plot_pairs",
    "rankings",
    "strengths",
    "template_options",
    "values",
}
# What `--help` lists for a probe. `--help-all` has the rest.
_COMMON = {
    "dataset", "model", "attributes", "text_column", "label_columns", "label_type", "group_column", "layers", "site",
    "sae", "pooling", "chat", "preset", "k", "controls", "device", "out", "as_json", "wait", "help", "help_all",
}  # fmt: skip
_NONE = "none"
"""Empties a list that a preset fills."""
_PLAIN_TYPES: dict[type, click.ParamType] = {int: click.INT, float: click.FLOAT}

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout.")
out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="Copy the figures, the report and the other files into this folder.",
)
url_option = click.option(
    "--url", metavar="URL", help="Address of the API. Default: DIMPROBE_URL, or http://127.0.0.1:8000."
)


def _read_tags(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    tags = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    if len(tags) < len(pairs):
        raise click.BadParameter("Write each as NAME=VALUE, and give each name once.")
    return tags or None


def _read_options(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any] | None:
    """Like tags, but true, false and whole numbers are not text."""
    given = _read_tags(context, option, pairs) or {}
    return {
        name: json.loads(value.lower()) if re.fullmatch(r"(?i)true|false|0|[1-9]\d*", value) else value
        for name, value in given.items()
    } or None


def tag_option(purpose: str) -> Callable[[Command], Command]:
    return click.option(
        "--tag",
        "tags",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_read_tags,
        help=f"{purpose} Repeat for several.",
    )


name_option = click.option("--name", help="What lists and MLflow call the job.")
tags_option = tag_option("A tag to find the job by, here and in MLflow.")

_PLACE_OPTIONS = {
    "--submit": click.option(
        "--submit", is_flag=True, help="Queue it through the API instead of running it here."
    ),
    "--wait": click.option("--wait", is_flag=True, help="With --submit: wait, and print the results."),
    "--url": url_option,
    "--allow-pickle": click.option(
        "--allow-pickle",
        is_flag=True,
        help="Load pickled weights, which can run any code, if a model has no others.",
    ),
    "--name": name_option,
    "--tag": tags_option,
    "--out": out_option,
    "--json": json_option,
}


def place_options(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Where a command's work runs, and where its answer goes. Pass what it receives to `split_place`."""

    def decorate(command: Command) -> Command:
        for flag, option in reversed(_PLACE_OPTIONS.items()):
            if flag not in without:
                command = option(command)
        return command

    return decorate


def settings_options(model: type[Settings], *, skip: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command one option per field of `model`. Pass what it receives to `given`."""

    def decorate(command: Command) -> Command:
        for name, info in reversed(model.model_fields.items()):
            if (field := info.alias or name) not in skip:
                command = _option(field, info, model is ProbeSettings)(command)
                owner = next(each for each in model.__mro__ if name in getattr(each, "__annotations__", ()))
                command.__click_params__[-1].section = owner.__doc__  # type: ignore[attr-defined]
        return command

    return decorate


class Sectioned(click.Command):
    """Lists a request's options under the docstring of the class that declares each."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                title = getattr(option, "section", "Running it, and its output")
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title.rstrip(".")):
                formatter.write_dl(records)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the user typed, as a request. Leaving defaults out lets a preset fill them."""
    return {field: value for field, value in options.items() if value is not None}


def _option(field: str, info: FieldInfo, is_probe: bool) -> Callable[[Command], Command]:
    word = (field.removesuffix("s") if field in _SINGULAR else field).replace("_", "-")
    flag = f"-{word}" if len(word) == 1 else f"--{word}"
    common: dict[str, Any] = {"help": _help(field, info, is_probe), "required": info.is_required()}
    if not info.is_required():
        common["default"] = None
    shapes = list(_alternatives(info.annotation))
    is_preset = any(field in preset for preset in PRESETS.values())
    if shapes == [bool]:
        flags = f"{flag}/--no-{word}" if info.default or is_preset else flag
        return click.option(flags, field, is_flag=True, **common)
    if get_origin(shapes[0]) is dict:
        common["help"] += " Repeat for several."
        return click.option(
            flag, field, metavar="NAME=VALUE", multiple=True, callback=_read_options, **common
        )
    lists = [shape for shape in shapes if get_origin(shape) is list]
    if not lists:
        return click.option(flag, field, type=_click_type(info.annotation), **common)

    item = get_args(lists[0])[0]
    words = [word for shape in shapes if get_origin(shape) is Literal for word in get_args(shape)]
    common["help"] += " Repeat for several."
    item_type = _NumberOrWord(words) if words else _click_type(item)
    if (is_preset or info.default) and isinstance(item_type, click.Choice):
        words, item_type = [_NONE], click.Choice([*item_type.choices, _NONE])
    return click.option(
        flag, field, type=item_type, multiple=True, callback=_collect(words, str in shapes), **common
    )


def _alternatives(annotation: Any) -> Iterator[Any]:
    """The types that an annotation allows, without their constraints and without None."""
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    elif annotation is not NoneType:
        yield annotation


def _click_type(annotation: Any) -> click.ParamType:
    shape, *others = _alternatives(annotation)
    if others == [str]:
        return _NumberOrName()
    if others and get_origin(others[0]) is Literal:
        return _NumberOrWord(list(get_args(others[0])))
    if get_origin(shape) is Literal:
        return _Choice(get_args(shape))
    if get_origin(shape) is tuple:
        return click.Tuple(list(map(_click_type, get_args(shape))))
    return _PLAIN_TYPES.get(shape, click.STRING)


def _help(field: str, info: FieldInfo, is_probe: bool) -> str:
    text, default = " ".join((info.description or "").split()), info.default
    if is_probe and field == "layers":  # Its description says what a request without it searches.
        return text
    if is_probe and field == "k":
        return f"{text} Default: {PRESETS['neurons']['k']}, or {default} at a place that you name."
    if info.is_required() or isinstance(default, bool) or default in (None, []):
        return text
    return f"{text} Default: {', '.join(default) if isinstance(default, list) else default}."


def _collect(
    words: Collection[str], takes_one: bool
) -> Callable[[click.Context, click.Parameter, tuple[Any, ...]], Any]:
    """Makes a list of an option's values. If its field `takes_one` too, a lone value stays as it is."""

    def collect(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
        word = next((value for value in values if value in words), None)
        if word and len(values) > 1:
            raise click.BadParameter(f"{word!r} stands alone. Leave it out, or the others.")
        if takes_one and len(values) == 1:
            return values[0]
        return [] if word == _NONE else word or list(values) or None

    return collect


class _NumberOrWord(click.ParamType):
    def __init__(self, words: list[str]) -> None:
        self.words = words
        self.name = "|".join(["N", *words])

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{self.name}]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        if value in self.words:
            return str(value)
        try:
            return int(value)
        except ValueError:
            self.fail(f"{value!r} is neither a number nor one of: {', '.join(self.words)}.", param, ctx)


class _NumberOrName(click.ParamType):
    name = "integer|name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        try:
            return int(value)
        except ValueError:
            return str(value)


class Abridged(Sectioned):
    """Its `--help` lists only the common options, and `--help-all` lists them all."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params.append(
            click.Option(
                ["--help-all"],
                is_flag=True,
                is_eager=True,
                expose_value=False,
                callback=self._help_all,
                help="Show every option and exit.",
            )
        )

    @staticmethod
    def _help_all(context: click.Context, option: click.Parameter, is_set: bool) -> None:
        if is_set:
            context.meta["help_all"] = True
            click.echo(context.get_help())
            context.exit()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if ctx.meta.get("help_all"):
            return super().format_options(ctx, formatter)
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        common = (each.get_help_record(ctx) for each in options if each.name in _COMMON)
        with formatter.section("Options"):
            return formatter.write_dl(list(filter(None, common)), col_max=22)


class _Choice(click.Choice):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if param and param.name == "estimator":
            refuse_removed_estimator(value)
        return super().convert(value, param, ctx)
