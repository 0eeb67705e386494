"""The files that are kept for one result."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from probing.report.curves import draw_result
from probing.report.scatter import draw_scatter, scatter_names
from probing.report.token_scores import write_token_scores
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result

if TYPE_CHECKING:
    from probing.checks.probed import Probed

PROBE_FORMAT_VERSION = 1


def write_result_files(probed: "Probed", result: Result, settings: ProbeSettings, folder: Path) -> None:
    """Write into `folder`, which is this result's own."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_text(result.model_dump_json(indent=1), encoding="utf-8")
    _write_probe(probed, result, folder / "probe.safetensors")
    write_token_scores(probed, folder / "test_scores.csv")
    draw_result(result, folder)
    plotted = [result.dimensions[:2], *map(list, settings.plot_pairs)]
    for name, dimensions in zip(scatter_names(settings.plot_pairs), plotted, strict=True):
        draw_scatter(probed, result, dimensions, folder, name)


def _write_probe(probed: "Probed", result: Result, path: Path) -> None:
    # safetensors stores an array's memory as it lies, whatever its strides.
    arrays = {name: np.array(array, order="C") for name, array in probed.selection.probe.arrays().items()}
    metadata = {
        "format_version": str(PROBE_FORMAT_VERSION),
        "values": json.dumps(result.values),
        "dimensions": json.dumps(result.dimensions),
        "model_labelled": json.dumps(result.model_labelled),
        "attribute": result.attribute,
        "model": result.model,
        "model_revision": result.model_revision,
        "layer": str(result.layer),
        "estimator": result.estimator,
    }
    path.write_bytes(safetensors.numpy.save(arrays, metadata))
