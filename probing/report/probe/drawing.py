"""Drawing a probe's figures and its report, into a folder that has its other files."""

from collections.abc import Mapping
from pathlib import Path

from probing.report.figures.numbers import number_figures
from probing.report.figures.result import result_figures
from probing.report.figures.scatter import draw_scatter
from probing.report.figures.style import save
from probing.report.probe.page import write_probe_report
from probing.schema.plots import Plots
from probing.schema.results import ProbeOutcome, Result


def draw_probe(outcome: ProbeOutcome, plots: Mapping[str, Plots], root: Path) -> None:
    """`plots` has, by its folder, each result that is not drawn yet."""
    for result in outcome.results:
        if result.folder in plots:
            draw_result(result, plots[result.folder], root / result.folder)
    write_probe_report(outcome, root)


def draw_result(result: Result, plots: Plots, folder: Path) -> None:
    for name, figure in result_figures(result):
        save(figure, folder, name)
    for name, figure in number_figures(result, plots.trends) if plots.trends else ():
        save(figure, folder, name)
    # The report shows every scatter that it finds, and an earlier request may have asked for other pairs.
    for earlier in folder.glob("scatter_*"):
        earlier.unlink()
    for index, plane in enumerate(plots.planes):
        name = "_".join(["scatter", *map(str, plane.dimensions if index else ())])
        draw_scatter(result, plane, folder, name)
