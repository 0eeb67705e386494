"""The public surface as data. `python -m tests.compatibility.surface` records it in surface.json."""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

import click
from pydantic import BaseModel

import probing
from probing.outcomes import Outcome, Patched
from probing.probe.selection import Selection
from probing.report.pairing import PairedResult
from probing.schema.curves import Difference
from probing.stats.paired import PairedTest
from service import client
from service.cli import main
from service.client.outcomes import Comparison, PatchResults, Predictions, ProbeResults, StudyResults
from tests.support.api import App

RECORD = Path(__file__).with_name("surface.json")
# What the public functions return. The fields of results and statuses are in the OpenAPI document.
RETURNED = [
    Outcome,
    Patched,
    PatchResults,
    Predictions,
    Selection,
    ProbeResults,
    StudyResults,
    Comparison,
    PairedResult,
    PairedTest,
    Difference,
]
# Only dimprobe calls these.
INTERNAL = {"RemoteJob.__init__", "DimensionProbe.fitted_as"}
PROSE = {"description", "summary", "title", "example", "examples"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return str(inspect.Signature(bare))


def python_names():
    names = {}
    exported = [getattr(module, name) for module in (probing, client) for name in module.__all__]
    for thing in (*exported, *RETURNED):
        if not inspect.isclass(thing):
            names[thing.__name__] = signature(thing)
            continue
        is_record = dataclasses.is_dataclass(thing)
        names[thing.__name__] = [base.__name__ for base in thing.__mro__ if issubclass(base, Exception)][1:]
        names |= {
            f"{thing.__name__}.{field.name}": "field"
            for field in (dataclasses.fields(thing) if is_record else ())
            if not field.name.startswith("_")
        }
        for name, member in vars(thing).items():
            constructs = name == "__init__" and not is_record and not issubclass(thing, BaseModel)
            if inspect.isfunction(member) and (constructs or not name.startswith(("_", "model_"))):
                names[f"{thing.__name__}.{name}"] = signature(member)
    return {name: shape for name, shape in names.items() if name not in INTERNAL}


def commands(command=main, path="dimprobe"):
    def describe(parameter):
        kind = "|".join(map(str, getattr(parameter.type, "choices", [parameter.type.name])))
        traits = [trait for trait in ("required", "multiple") if getattr(parameter, trait)]
        return " ".join([*parameter.opts, *parameter.secondary_opts, kind, *traits])

    found = {path: [describe(parameter) for parameter in command.params]}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found |= commands(command.get_command(context, name), f"{path} {name}")
    return found


def without_prose(node, *, keys_are_names=False):
    if isinstance(node, list):
        return [without_prose(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: without_prose(value, keys_are_names=key == "properties" and not keys_are_names)
        for key, value in node.items()
        if keys_are_names or key not in PROSE
    }


def openapi():
    with tempfile.TemporaryDirectory() as folder:
        app = App(Path(folder))
        document = without_prose(app.http.get("/openapi.json").json)
        app.backend.close()
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    schemas = {}
    for name, schema in document["components"]["schemas"].items():
        schemas |= {f"{name}.{field}": shape for field, shape in schema.pop("properties", {}).items()}
        schemas[name] = schema
    return operations | schemas


def surface():
    parts = {"python": python_names(), "cli": commands(), "http": openapi()}
    return {f"{part}: {name}": shape for part, names in parts.items() for name, shape in names.items()}


if __name__ == "__main__":
    # A line for each name, so that a change reads well in a diff.
    lines = (
        f"{json.dumps(name)}: {json.dumps(shape, sort_keys=True)}"
        for name, shape in sorted(surface().items())
    )
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
