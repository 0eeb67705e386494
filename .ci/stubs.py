"""Write the stubs from which an editor learns the arguments that `@takes` adds at run time: `make stubs`."""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import probing
import service.client

HEADER = (
    "# Written by `make stubs` from the fields of the requests. Edit those instead.\n# mypy: ignore-errors\n"
)
QUOTES = '"""'
DOTTED_NAME = re.compile(r"(?<!['\w./-])((?:[a-z_]+\.)+)([A-Z]\w*)")


def takes_fields(member: object) -> bool:
    return inspect.isfunction(member) and "__signature__" in vars(member)


def declaration(function: Callable[..., Any]) -> str:
    signature = str(inspect.signature(function)).replace("=Ellipsis", "=...").replace("= Ellipsis", "= ...")
    return f"def {function.__name__}{signature}:\n{textwrap.indent(f'{QUOTES}{function.__doc__}{QUOTES}', '    ')}\n"


def stub_of(package: ModuleType) -> str:
    imports, body = {"from typing import Any, Literal, Optional, Union"}, []
    for name in package.__all__:
        member = getattr(package, name)
        methods = list(filter(takes_fields, vars(member).values()))
        if takes_fields(member):
            body.append(declaration(member))
        elif methods:
            imports.add(f"from {member.__module__} import {name} as _{name}")
            body.append(f"class {name}(_{name}):")
            body += [textwrap.indent(declaration(method), "    ") for method in methods]
        else:
            imports.add(f"from {member.__module__} import {name} as {name}")
    declarations = "\n".join(["__version__: str\n", *body] if hasattr(package, "__version__") else body)
    for line in re.findall(r"^ *def .*", declarations, re.MULTILINE):
        imports |= {f"import {module.rstrip('.')}" for module, _ in DOTTED_NAME.findall(line)}
    return "\n".join([HEADER, *sorted(imports), "", declarations])


def stubs() -> dict[Path, str]:
    return {
        Path(package.__path__[0], "__init__.pyi"): stub_of(package) for package in (probing, service.client)
    }


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)
