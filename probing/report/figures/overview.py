"""One attribute across a study, as wide as a page: scores, overlap and transfer, by layer or over training."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from string import ascii_lowercase
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from probing.report.figures.fonts import supply_fonts
from probing.report.figures.style import (
    GREY,
    HEAT,
    LOWEST_NMI,
    colour,
    dashes,
    house_style,
    save,
    shorten,
)
from probing.stats.aggregates import group_by, most_steps
from probing.stats.overlap import SIGNIFICANCE, Overlap, overlap
from probing.stats.replicates import Estimate, estimate, mean_of
from probing.study.layer_choice import at_last_step, common_layer, paired_with_last_step
from probing.study.summary import (
    OverlapFamily,
    StudyResult,
    StudySummary,
    Transfer,
    mean_transfer,
    same_values,
)

_PAGE_INCHES, _DPI = 6.3, 200
_MOST_LINES = 3
_MOST_WRITTEN_CELLS = 12
_SMALL: dict[Any, Any] = {
    **{"font.size": 8, "axes.titlesize": 8, "axes.titlelocation": "left", "legend.fontsize": 7.5},
    **{"xtick.labelsize": 7, "ytick.labelsize": 7, "lines.linewidth": 1.1, "lines.markersize": 3},
}
_WAYS: dict[str, dict[str, Any]] = {
    "own": {"label": "Own dimensions", "color": "black", "marker": "o"},
    "refitted": {"label": "Source's dimensions, refitted", "color": colour(2), "marker": "s"},
    "unchanged": {"label": "Source's probe, unchanged", "color": colour(3), "marker": "D", "ls": "--"},
    "random": {"label": "Random dimensions", "color": GREY, "marker": "x", "ls": ":"},
}

Panel = Callable[[Axes], None]


@dataclass(frozen=True)
class _Block:
    """A grid of panels with one legend under it."""

    panels: list[Panel]
    columns: int = 2
    height: float = 1.75
    """Of a row, in inches."""
    shared: bool = False
    """Whether the panels have one scale, and so one label for each axis."""

    @property
    def rows(self) -> int:
        return math.ceil(len(self.panels) / self.columns)


class Overview:
    """`results` are one attribute's, and `chosen` those of them at the chosen layers."""

    def __init__(self, results: list[StudyResult], chosen: list[StudyResult], summary: StudySummary) -> None:
        self._results, self._chosen, self._summary = results, chosen, summary
        self._attribute, self._k = results[0].attribute, most_steps(results)
        self._datasets = list(dict.fromkeys(each.treebank_name for each in results))
        self._alike = same_values(results)
        self.over_training = any(each.lineage for each in results)
        lines = group_by(results, lambda each: each.line).values()
        self.by_layer = not self.over_training and any(len({r.layer for r in line}) > 1 for line in lines)
        self.has_axis = self.over_training or self.by_layer

    def draw(self, folder: Path, name: str) -> None:
        """Without layers or steps to go by, the scores are against the number of dimensions."""
        scores = self._scores(self._along_axis if self.has_axis else self._along_dimensions)
        overlaps, transfers = [*self._retained(), *self._overlaps()], list(self._transfers())
        if len(scores.panels) == 1:
            blocks = [_Block(scores.panels + overlaps), _Block(transfers, shared=len(transfers) > 1)]
        elif len(overlaps) == len(transfers) == 1:
            blocks = [scores, _Block(overlaps + transfers, height=2)]
        else:
            blocks = [scores, _Block(overlaps), _Block(transfers, shared=len(transfers) > 1)]
        if not self.has_axis and len(self._datasets) > 2:
            blocks = [scores, self._matrices(transfer=False)]
        _compose(blocks, folder, name)

    def draw_curves(self, folder: Path, name: str) -> None:
        _compose([self._scores(self._along_dimensions)], folder, name)

    def draw_pairs(self, folder: Path, name: str) -> None:
        _compose([self._matrices(transfer=True)], folder, name)

    def _scores(self, draw: Callable[[Axes, list[StudyResult], dict[str, Any]], None]) -> _Block:
        """A line for each dataset and model: on one panel if they are few, or else on one for each dataset."""
        models = list(dict.fromkeys(each.line for each in self._results))
        lines = group_by(self._results, lambda each: (each.treebank_name, each.line))
        together = len(lines) <= _MOST_LINES or len(self._datasets) == 1

        def panel(datasets: list[str], axes: Axes) -> None:
            own = [(key, results) for key, results in lines.items() if key[0] in datasets]
            for position, ((dataset, model), results) in enumerate(own):
                index = position if together else models.index(model)
                names = [self._named(dataset)] * (len(datasets) > 1) + [shorten(model)] * (len(models) > 1)
                draw(axes, results, {"color": colour(index), "ls": dashes(index), "label": ", ".join(names)})
            labelled = ", model-labelled" * any(each.model_labelled for each in self._results)
            axes.set_ylabel(f"{shorten(self._attribute, 20)} NMI{labelled}")
            if together:
                alone = [self._named(datasets[0])] * (len(datasets) == 1) + [models[0]] * (len(models) == 1)
                axes.set_title(shorten(", ".join(alone)) or "Selected dimensions")
            else:
                axes.set_title(
                    self._named(datasets[0], "\n", 17 if len(self._datasets) > 16 else 22), size=7.5
                )

        if together:
            return _Block([partial(panel, self._datasets)], columns=1, height=2)
        count = len(self._datasets)
        columns = count if count <= 4 else 3 if count <= 6 else 4 if count <= 16 else 6
        height = (1.6 if count <= 4 else 1.15 if count <= 16 else 0.85) + 0.1 * (not self._alike)
        return _Block([partial(panel, [name]) for name in self._datasets], columns, height, shared=True)

    def _named(self, dataset: str, gap: str = " ", limit: int = 24) -> str:
        """With its values, where the datasets' differ."""
        values = dict.fromkeys(
            v for each in self._results if each.treebank_name == dataset for v in each.values
        )
        return shorten(dataset, limit) + (
            "" if self._alike else f"{gap}({shorten(', '.join(values), limit)})"
        )

    def _picked(self, results: list[StudyResult]) -> list[StudyResult]:
        chosen = set(map(id, self._chosen))
        return [each for each in results if id(each) in chosen]

    def _along_dimensions(self, axes: Axes, results: list[StudyResult], style: dict[str, Any]) -> None:
        seeds = at_last_step(self._picked(results))
        curve = {
            step: mean_of(estimate(each.curves, each.intervals, step=step) for each in seeds)
            for step in range(1, most_steps(seeds) + 1)
        }
        _draw_estimates(axes, curve, **style, marker="o" if len(curve) <= 5 else "")
        axes.set(xlabel="Dimensions", xlim=(0, self._k + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))

    def _along_axis(self, axes: Axes, results: list[StudyResult], style: dict[str, Any]) -> None:
        picked = self._picked(results)
        places = group_by(picked if self.over_training else results, self._place)
        curve = {x: mean_of(estimate(r.curves, r.intervals) for r in seeds) for x, seeds in places.items()}
        if (not results[0].lineage) if self.over_training else len(curve) == 1:
            # A model with one place, such as static vectors, is a level for the others to pass.
            (level,) = curve.values()
            everywhere = [self._place(r) for r in self._results if r.lineage or self.by_layer]
            _draw_estimates(axes, dict.fromkeys((min(everywhere), max(everywhere)), level), **style)
        else:
            _draw_estimates(axes, curve, **style, marker="o", ms=2.5 if len(self._datasets) <= 16 else 0)
            if self.by_layer and picked[0].dev_nmi is not None:
                layers = sorted({each.layer for each in picked})
                ring: dict[str, Any] = {"ls": "", "marker": "o", "ms": 7, "mfc": "none"}
                axes.plot(layers, [curve[layer].mean for layer in layers], mec=style["color"], **ring)
                axes.plot([], [], mec="black", label="Best layer on dev", **ring)
        self._label_axis(axes)

    def _place(self, result: StudyResult) -> int:
        return (result.training_step or 0) if self.over_training else result.layer

    def _label_axis(self, axes: Axes) -> None:
        places = sorted({self._place(each) for each in self._results})
        axes.set_xlabel("Training step" if self.over_training else "Layer")
        positive = [place for place in places if place]
        if self.over_training and positive and positive[-1] >= 30 * positive[0]:
            axes.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(positive[0])), linscale=0.5)
        elif len(places) == 1:
            axes.set(xticks=places, xlim=(places[0] - 1, places[0] + 1))
        else:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    def _stops(self) -> Iterator[tuple[str, dict[tuple[str, int], int]]]:
        """For each model, a name, and the place on the axis of each series and layer that is drawn."""
        lines = group_by(self._results, lambda each: each.line)
        for line, results in lines.items():
            names = [shorten(line, 24)] * (len(lines) > 1)
            if self.over_training:
                layer = common_layer(self._picked(results))
                results = [each for each in results if each.layer == layer and each.lineage]  # noqa: PLW2901
                names.append(f"layer {layer}")
            stops = {(each.series, each.layer): self._place(each) for each in results}
            yield "".join(f", {name}" for name in names), stops

    def _overlaps(self) -> Iterator[Panel]:
        families = [each for each in self._summary.overlaps if each.attribute == self._attribute]
        for name, stops in self._stops():
            if pairs := {stops[f.series, f.layer]: f.pairs for f in families if (f.series, f.layer) in stops}:
                yield partial(self._draw_overlap, dict(sorted(pairs.items())), f"Between datasets{name}")

    def _draw_overlap(self, pairs: dict[int, list[Overlap]], title: str, axes: Axes) -> None:
        """One pair with the range of its seeds, or a dot for each of many pairs and their mean."""
        places, everything = list(pairs), [(x, pair) for x, group in pairs.items() for pair in group]
        self._label_axis(axes)
        _draw_chance(axes, pairs)
        favoured = {x: [p.expected_favoured for p in group if p.p_favoured] for x, group in pairs.items()}
        if known := {x: np.mean(np.array(counts)) for x, counts in favoured.items() if counts}:
            style: dict[str, Any] = {"color": colour(4), "ls": "--", "marker": "_"}
            axes.plot(list(known), list(known.values()), label="Different attributes", **style)
        many = len(everything) > len(places)
        means = [fmean(fmean(pair.shared_by_seed) for pair in group) for group in pairs.values()]
        axes.plot(places, means, color="black", label="Mean over pairs" if many else "", zorder=3 + many)
        xs = np.array([x for x, _ in everything], float)
        counts = np.array([fmean(pair.shared_by_seed) for _, pair in everything])
        passed = np.array([pair.significant for _, pair in everything])
        if not many:
            low, high = ([end(pair.shared_by_seed) for _, pair in everything] for end in (min, max))
            axes.vlines(xs, low, high, color="black", lw=0.6)
        elif not self.over_training:
            xs += np.random.default_rng(0).uniform(-0.25, 0.25, len(xs)) * min(np.diff(places), default=1)
        size = 4 if not many else 2.4 if len(xs) < 1000 else 1.2
        dots: dict[str, Any] = {"ls": "", "marker": "o", "ms": size, "mew": size / 6, "zorder": 3}
        dots["rasterized"] = len(xs) > 2000
        ink = colour(1) if many else "black"
        edge = "#999999" if many else "black"
        axes.plot(xs[passed], counts[passed], color=ink, label=f"Holm p < {SIGNIFICANCE}", **dots)
        axes.plot(xs[~passed], counts[~passed], mfc="white", mec=edge, label="Not significant", **dots)
        self._label_shared(axes, title + ", values differ" * (not self._alike))

    def _label_shared(self, axes: Axes, title: str) -> None:
        axes.set(title=title, ylabel=f"Dimensions shared, of {self._k}")
        axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

    def _retained(self) -> Iterator[Panel]:
        """How much of its final selection a model over training already has."""
        earlier = [(one, last) for one, last in paired_with_last_step(self._chosen) if one is not last]

        def panel(title: str, pairs: list[tuple[StudyResult, StudyResult]], axes: Axes) -> None:
            found = [(self._place(one), overlap(one.treebank_name, "", one, last)) for one, last in pairs]
            self._label_axis(axes)
            _draw_chance(axes, {x: [pair] for x, pair in sorted(found, key=lambda each: each[0])})
            for dataset, own in group_by(found, lambda each: each[1].first).items():
                seeds = sorted(group_by(own, lambda each: each[0]).items())
                counts = {x: [pair.shared for _, pair in group] for x, group in seeds}
                ink = colour(self._datasets.index(dataset) if len(self._datasets) <= _MOST_LINES else 0)
                label = self._named(dataset) if 1 < len(self._datasets) <= _MOST_LINES else ""
                axes.plot(list(counts), list(map(fmean, counts.values())), "o-", color=ink, label=label)
                ends = ([end(each) for each in counts.values()] for end in (min, max))
                axes.vlines(list(counts), *ends, color=ink, lw=0.6)
            self._label_shared(axes, title)

        lines = group_by(earlier, lambda pair: pair[0].line)
        for line, pairs in lines.items():
            yield partial(panel, "With the last step" + f", {shorten(line, 24)}" * (len(lines) > 1), pairs)

    def _transfers(self) -> Iterator[Panel]:
        """Each direction between two datasets, or the mean over the pairs of more."""
        own = [each for each in self._summary.transfers if each.attribute == self._attribute]
        for name, stops in self._stops():
            found = [each for each in own if (each.series, each.layer) in stops]
            ways = group_by(found, lambda each: f"{shorten(each.source, 18)} → {shorten(each.target, 18)}")
            for title, group in ways.items() if len(ways) <= 2 else [("Transfer, mean over pairs", found)]:
                places = group_by(group, lambda each: stops[each.series, each.layer])  # noqa: B023
                yield partial(self._draw_transfer, places, title + name)

    def _draw_transfer(self, places: Mapping[int, list[Transfer]], title: str, axes: Axes) -> None:
        for position, (way, style) in enumerate(_WAYS.items()):
            if curve := {x: score for x, each in places.items() if (score := mean_transfer(each, way))}:
                apart = 0.2 * (position - 1.5) if len(places) == 1 else 0
                _draw_estimates(axes, {x + apart: score for x, score in curve.items()}, **style, ms=2.5)
        self._label_axis(axes)
        axes.set(title=title + ", values differ" * (not self._alike), ylabel="NMI on the target")

    def _matrices(self, *, transfer: bool) -> _Block:
        """Every pair at one layer. All of a study's maps of overlap have one scale."""
        panels: list[Panel] = []
        most = most_shared(self._summary.overlaps)
        for series, results in group_by(at_last_step(self._chosen), lambda each: each.series).items():
            key = series, self._attribute, common_layer(results)
            where = f"{shorten(series, 22)}, layer {key[2]}" + "\nValues differ" * (not self._alike)
            for family in self._summary.overlaps:
                if (family.series, family.attribute, family.layer) == key:
                    panels.append(partial(_draw_shared, family.pairs, where, most))
            moved = [
                t for t in self._summary.transfers if transfer and (t.series, t.attribute, t.layer) == key
            ]
            panels += [partial(self._draw_moved, moved, way) for way in _WAYS if moved and way != "own"][:2]
        if len(self._datasets) > _MOST_WRITTEN_CELLS:
            return _Block(panels, columns=1, height=min(5.2, 1.2 + 0.13 * len(self._datasets)))
        return _Block(panels, height=1.3 + 0.14 * len(self._datasets))

    def _draw_moved(self, transfers: list[Transfer], way: str, axes: Axes) -> None:
        cells = np.full((len(self._datasets),) * 2, np.nan)
        for (source, target), seeds in group_by(transfers, lambda each: (each.source, each.target)).items():
            row, column = self._datasets.index(source), self._datasets.index(target)
            for place, name in (((row, column), way), ((column, column), "own")):
                if score := mean_transfer(seeds, name):
                    cells[place] = score.mean
        texts = {
            place: f"{score:z.2f}".replace("0.", ".", abs(score) < 1).replace("-", "−")
            for place, score in np.ndenumerate(cells)
        }
        _draw_matrix(axes, cells, texts, self._datasets, self._datasets, (0, 1), "NMI")
        axes.set(title=_WAYS[way]["label"], xlabel="Target", ylabel="Source")


def most_shared(families: Iterable[OverlapFamily]) -> float:
    return max((fmean(pair.shared_by_seed) for family in families for pair in family.pairs), default=0)


def _draw_shared(pairs: Sequence[Overlap], title: str, most: float, axes: Axes) -> None:
    """The lower triangle. The scale reaches well past chance, so that chance never looks bright."""
    names = list(dict.fromkeys(name for pair in pairs for name in (pair.first, pair.second)))
    cells, texts = np.full((len(names) - 1,) * 2, np.nan), {}
    for pair in pairs:
        column, row = sorted(map(names.index, (pair.first, pair.second)))
        cells[row - 1, column] = count = fmean(pair.shared_by_seed)
        texts[row - 1, column] = f"{count:.0f}" * (len(names) <= _MOST_WRITTEN_CELLS) + "*" * pair.significant
    chance = fmean(pair.expected for pair in pairs)
    top = max(most, *(2 * pair.chance_range[1] for pair in pairs if pair.chance_range), chance + 1)
    _draw_matrix(axes, cells, texts, names[1:], names[:-1], (chance, top), "Dimensions shared")
    axes.set(title=title, xlabel=f"Chance: {chance:.1f}.  * Holm p < {SIGNIFICANCE}")


def draw_overlap_map(pairs: Sequence[Overlap], title: str, most: float, folder: Path, name: str) -> None:
    datasets = len({name for pair in pairs for name in (pair.first, pair.second)})
    columns, height = (2, 1.3 + 0.14 * datasets) if datasets <= _MOST_WRITTEN_CELLS else (1, 5.2)
    _compose(
        [_Block([partial(_draw_shared, pairs, title, most)], columns, height)],
        folder,
        name,
        narrow=columns > 1,
    )


def _draw_matrix(
    axes: Axes,
    cells: Any,
    texts: Mapping[Any, str],
    rows: list[str],
    columns: list[str],
    scale: tuple[float, float],
    label: str,
) -> None:
    edges = np.arange(len(rows) + 1) - 0.5
    mesh = axes.pcolormesh(edges, edges, cells, cmap=HEAT, vmin=scale[0], vmax=scale[1])
    axes.set_xticks(range(len(columns)), [shorten(name, 14) for name in columns], rotation=45, ha="right")
    axes.set_yticks(range(len(rows)), [shorten(name, 14) for name in rows])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.figure.colorbar(mesh, ax=axes, label=label, extend="min", aspect=25, pad=0.02)
    for (row, column), text in texts.items():
        if not np.isnan(cells[row, column]) and (len(rows) <= _MOST_WRITTEN_CELLS or text == "*"):
            ink = "black" if mesh.norm(cells[row, column]) > 0.5 else "white"
            axes.text(column, row, text, ha="center", va="center", fontsize=6, color=ink)


def _draw_chance(axes: Axes, pairs: Mapping[int, list[Overlap]]) -> None:
    ranges = [[pair.chance_range for pair in group if pair.chance_range] for group in pairs.values()]
    low, high = [np.min(each) for each in ranges], [np.max(each) for each in ranges]
    if len(set(low)) == len(set(high)) == 1:
        axes.axhspan(low[0], high[0], color="#e2e2e2", lw=0, label="Chance (95%)")
    else:
        axes.fill_between(list(pairs), low, high, step="mid", color="#e2e2e2", lw=0, label="Chance (95%)")


def _draw_estimates(axes: Axes, curve: Mapping[Any, Estimate], **style: Any) -> None:
    places = sorted(curve)
    mean, low, high = np.array([[curve[x].mean, curve[x].low, curve[x].high] for x in places], float).T
    axes.plot(places, mean, **style)
    if len(places) > 1:
        axes.fill_between(places, low, high, color=style["color"], alpha=0.14, lw=0)
    else:
        axes.vlines(places, low, high, color=style["color"], lw=0.8)
    axes.axhline(0, color=GREY, lw=0.5, zorder=0)
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
    axes.grid(axis="y", visible=True)


@house_style()
def _compose(blocks: Iterable[_Block], folder: Path, name: str, *, narrow: bool = False) -> None:
    """One block under another. A lone panel is as wide as a column."""
    blocks = [block for block in blocks if block.panels]
    count = sum(len(block.panels) for block in blocks)
    narrow |= count == 1 and blocks[0].height <= 2
    heights = [block.rows * block.height + 0.45 for block in blocks]
    letters = iter(ascii_lowercase if count > 1 else "")
    with rc_context(_SMALL):
        figure = Figure((_PAGE_INCHES / (1 + narrow), sum(heights)), _DPI, layout="constrained")
        parts = figure.subfigures(len(blocks), squeeze=False, height_ratios=heights)[:, 0]
        for part, block in zip(parts, blocks, strict=True):
            columns, many = min(block.columns, len(block.panels)), block.shared and len(block.panels) > 2
            grid = list(part.subplots(block.rows, columns, squeeze=False, sharey=block.shared).flat)
            for index, (axes, panel) in enumerate(zip(grid, block.panels, strict=False)):
                panel(axes)
                if not many and (letter := next(letters, None)):
                    axes.set_title(f"({letter}) {axes.get_title('left')}")
                if block.shared:
                    axes.yaxis.label.set_visible(index % columns == 0 and not many)
                    last = index + columns >= len(block.panels)
                    axes.xaxis.label.set_visible(last)
                    axes.tick_params(labelbottom=last)
            for axes in grid[len(block.panels) :]:
                axes.remove()
            del grid[len(block.panels) :]
            for axes in grid:
                _cut(axes)
            if many:
                part.supylabel(grid[0].get_ylabel(), size=8)
            keys = {
                label: key
                for axes in grid
                for key, label in zip(*axes.get_legend_handles_labels(), strict=True)
            }
            if keys:
                across = 1 + (not narrow) if max(map(len, keys)) > 30 else 2 if narrow else 4
                part.legend(keys.values(), keys, loc="outside lower center", ncols=across, columnspacing=1.2)
        # Laid out once, not for each format.
        supply_fonts(figure)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        save(figure, folder, name, pdf=True, dpi=_DPI)


def _cut(axes: Axes) -> None:
    """One overconfident probe far below zero would flatten the rest."""
    if "NMI" in axes.get_ylabel() and axes.dataLim.ymin < LOWEST_NMI:
        axes.set_ylim(LOWEST_NMI, min(max(axes.get_ylim()[1], 0.1), 1.05))
        axes.text(0.02, 0.02, f"Cut at −{-LOWEST_NMI:g}", transform=axes.transAxes, size=6.5, color=GREY)
