"""Self-contained HTML reports: no script and no request, so they open in any sandboxed frame."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from probing.report.figures.comparisons import draw_by_layer
from probing.report.figures.heat import draw_layers
from probing.report.figures.scatter import HoverMap, scatter_names
from probing.report.figures.style import shorten
from probing.schema.results import ProbeOutcome, Result
from probing.stats.aggregates import group_by

_PICTURES = ("curves", "dimensions", "controls", "rankings", "stability")
_MOST_PICTURED_RESULTS = 24


@dataclass(frozen=True)
class Scatter:
    image: bytes
    hover: HoverMap


@dataclass(frozen=True)
class _Section:
    result: Result
    pictures: dict[str, bytes]
    scatters: list[Scatter]


def write_probe_report(outcome: ProbeOutcome, folder: Path) -> None:
    """Write `report.html` from the results' files under `folder`, and two figures if layers were compared."""
    results = outcome.results
    treebank = results[0].treebank if results else outcome.settings.treebank
    pictured = results if len(results) <= _MOST_PICTURED_RESULTS else _best_layers(results)
    scatters = scatter_names(outcome.settings.plot_pairs)
    sections = [
        _read_section(result, folder / result.folder, scatters)
        if result in pictured
        else _Section(result, {}, [])
        for result in results
    ]
    folder.mkdir(parents=True, exist_ok=True)
    layers = {}
    if len({result.layer for result in results}) > 1:
        labels = " (model-labelled)" if results[0].model_labelled else ""
        title = f"{shorten(treebank)}{labels}\n{shorten(results[0].model_name)}, {results[0].estimator}"
        draw_layers(results, title, folder, "layers")
        draw_by_layer(results, title, folder, "nmi_by_layer")
        layers = {name: (folder / f"{name}.png").read_bytes() for name in ("layers", "nmi_by_layer")}
    write_page(
        "probe.html",
        folder,
        title=f"Probe of {treebank}",
        settings=outcome.settings.model_dump(mode="json"),
        outcome=outcome,
        sections=sections,
        layers=layers,
    )


def write_page(template: str, folder: Path, **content: Any) -> None:
    page = _templates().get_template(template).render(content)
    (folder / "report.html").write_text(page, encoding="utf-8")


def read_scatter(read: Callable[[str], bytes], name: str) -> Scatter:
    return Scatter(read(f"{name}.png"), HoverMap.model_validate_json(read(f"{name}.json")))


def _best_layers(results: list[Result]) -> list[Result]:
    by_attribute = group_by(results, lambda result: result.attribute)
    return [max(layers, key=lambda result: result.curves.lbnmi[-1]) for layers in by_attribute.values()]


def _read_section(result: Result, folder: Path, scatters: list[str]) -> _Section:
    paths = (folder / f"{name}.png" for name in _PICTURES)
    return _Section(
        result,
        pictures={path.stem: path.read_bytes() for path in paths if path.exists()},
        scatters=[read_scatter(lambda file: (folder / file).read_bytes(), name) for name in scatters],
    )


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("probing.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        score=lambda number: "–" if number is None else f"{number:.3f}".replace("-", "−"),
        count_of=lambda number: f"{number:,}",
        as_json=lambda value: json.dumps(value, ensure_ascii=False),
        data_url=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
    )
    return templates
