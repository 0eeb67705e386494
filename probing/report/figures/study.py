"""A study's figures: an overview of each attribute, and comparisons of models, attributes and datasets."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from probing.report.figures.drawing import (
    COLUMN,
    GREY,
    PAGE,
    Block,
    Panel,
    colour,
    compose,
    draw_estimates,
    draw_line,
    draw_matrix,
    line_style,
    name_rows,
    score_axes,
    step_axes,
)
from probing.report.rows import probed_at
from probing.schema.curves import Score, with_maxima
from probing.stats.aggregates import (
    Estimate,
    estimate,
    group_by,
    mean_at,
    mean_curve,
    mean_of,
    milestones,
    most_steps,
)
from probing.stats.overlap import SIGNIFICANCE, Overlap, overlap
from probing.studies.summary import (
    OverlapFamily,
    StudyResult,
    StudySummary,
    Transfer,
    at_last_step,
    common_layer,
    mean_transfer,
    paired_with_last_step,
    same_values,
)
from probing.wording import counted_as, shorten

_MOST_WRITTEN_CELLS = 12


def fullest(layers: Iterable[OverlapFamily]) -> OverlapFamily | None:
    """The layer with most overlap among those that encode the label. The Holm correction allows for this choice."""
    return max(
        layers, key=lambda family: sum(pair.shared for pair in family.pairs if pair.encoded), default=None
    )


def most_shared(families: Iterable[OverlapFamily]) -> float:
    return max((pair.shared for family in families for pair in family.pairs), default=0)


def draw_shared(pairs: Sequence[Overlap], title: str, most: float, axes: Axes) -> None:
    """A heat map of each pair's overlap. The scale reaches well past chance, so that chance never looks bright."""
    names = list(dict.fromkeys(name for pair in pairs for name in (pair.first, pair.second)))
    cells = np.full((len(names) - 1,) * 2, np.nan)
    texts: dict[tuple[int, ...], str] = {}
    for pair in pairs:
        column, row = sorted(map(names.index, (pair.first, pair.second)))
        cells[row - 1, column] = count = pair.shared
        texts[row - 1, column] = (str(count) if len(names) <= _MOST_WRITTEN_CELLS else "") + (
            "*" if pair.significant else ""
        )
    chance = fmean(pair.expected for pair in pairs)
    top = max(most, *(2 * pair.chance_range[1] for pair in pairs if pair.chance_range), chance + 1)
    _draw_pairs(
        axes,
        cells,
        names[1:],
        names[:-1],
        scale=(chance, top),
        label="Dimensions shared",
        text=lambda *cell: texts[cell],
    )
    axes.set(title=title, xlabel=f"Chance: {chance:.1f}.  * Holm p < {SIGNIFICANCE}")


def block_of_maps(maps: list[Panel], datasets: int) -> Block:
    if datasets > _MOST_WRITTEN_CELLS:
        return Block(maps, columns=1, height=min(4.4, 0.5 + 0.13 * datasets))
    return Block(maps, height=0.7 + 0.13 * datasets)


def draw_transferred(
    datasets: list[str], transfers: list[Transfer], way: str, score: Score, where: str, axes: Axes
) -> None:
    cells = np.full((len(datasets) + 1, len(datasets)), np.nan)
    for (source, target), seeds in group_by(transfers, lambda each: (each.source, each.target)).items():
        row, column = datasets.index(source), datasets.index(target)
        for place, name in (((row, column), way), ((column, column), "own"), ((-1, column), "random")):
            if mean := mean_transfer(seeds, name, score.name if score.name in seeds[0].further else None):
                cells[place] = mean.mean

    def text(row: int, column: int) -> str:
        return (
            re.sub(r"\b0\.", ".", f"{cells[row, column]:z.2f}")
            if len(datasets) <= _MOST_WRITTEN_CELLS
            else ""
        )

    _draw_pairs(axes, cells, [*datasets, "Random"], datasets, scale=(0, 1), label=score.label, text=text)
    axes.set(title=f"{way.title()}, {where}", xlabel="Target", ylabel="Source")


def _draw_pairs(
    axes: Axes, cells: NDArray[np.float64], rows: list[str], columns: list[str], **how: Any
) -> None:
    rows, columns = ([shorten(name, 14) for name in names] for names in (rows, columns))
    draw_matrix(axes, cells, rows, columns, rotation=45, **how)


_MOST_LINES = 3
_RING: dict[str, Any] = {"ls": "", "marker": "o", "ms": 7, "mfc": "none"}
_WAYS: dict[str, dict[str, Any]] = {
    "own": {"label": "Own dimensions", "color": "black", "marker": "o"},
    "refitted": {"label": "Transferred, refitted", "color": colour(2), "marker": "s"},
    "unchanged": {"label": "Transferred, unchanged", "color": colour(3), "marker": "D", "ls": "--"},
    "random": {"label": "Random", "color": GREY, "marker": "x", "ls": ":"},
}


class Overview:
    """One attribute across a study. `results` are all of its results, and `chosen` those at the chosen layers."""

    def __init__(self, results: list[StudyResult], chosen: list[StudyResult], summary: StudySummary) -> None:
        self._results, self._chosen, self._summary = results, chosen, summary
        self._attribute, self._k = results[0].attribute, most_steps(results)
        self._datasets = list(dict.fromkeys(each.dataset_name for each in results))
        self._lead = results[0].curves.lead
        self._alike = same_values(results)
        self.over_training = any(each.lineage for each in results)
        lines = group_by(results, lambda each: each.line).values()
        self.by_layer = not self.over_training and any(len({r.layer for r in line}) > 1 for line in lines)
        self.has_axis = self.over_training or self.by_layer

    def figure(self) -> Figure:
        """Without layers or steps to go by, the scores are against the number of dimensions."""
        scores = self._scores(self._along_axis if self.has_axis else self._along_dimensions)
        overlaps, transfers = [*self._retained(), *self._overlaps()], list(self._transfers())
        below = Block(transfers, shared=len(transfers) > 1)
        if not self.has_axis and len(self._datasets) > 2:
            blocks = [scores, self._matrices(transfer=False)]
        elif len(scores.panels) == 1:
            blocks = [Block([*scores.panels, *overlaps], 3 if len(overlaps) == 2 else 2), below]
        elif len(overlaps) == len(transfers) == 1:
            blocks = [scores, Block(overlaps + transfers, height=1.6)]
        else:
            blocks = [scores, Block(overlaps), below]
        return _page(*blocks)

    def curves_figure(self) -> Figure:
        return _page(self._scores(self._along_dimensions))

    @property
    def has_maps(self) -> bool:
        """Whether `pairs_figure` would show anything that `figure` does not."""
        more = self._summary.transfers or (self.has_axis and len(self._datasets) > 2)
        return bool(more and self._matrices(transfer=True).panels)

    def pairs_figure(self) -> Figure:
        return _page(self._matrices(transfer=True))

    def _scores(self, draw: Callable[[Axes, list[StudyResult], dict[str, Any]], None]) -> Block:
        """A line for each dataset and model: on one panel if they are few, or else on one for each dataset."""
        models = list(dict.fromkeys(each.line for each in self._results))
        lines = group_by(self._results, lambda each: (each.dataset_name, each.line))
        together = len(lines) <= _MOST_LINES or len(self._datasets) == 1

        def panel(datasets: list[str], axes: Axes) -> None:
            own = [(key, results) for key, results in lines.items() if key[0] in datasets]
            for position, ((dataset, model), results) in enumerate(own):
                index = position if together else models.index(model)
                names = [self._named(dataset)] if len(datasets) > 1 else []
                if len(models) > 1:
                    names.append(shorten(model))
                draw(axes, results, line_style(index, ", ".join(names)))
            if any(line.get_markerfacecolor() == "none" for line in axes.lines):
                axes.plot([], [], mec="black", label="Best layer on dev", **_RING)
            labelled = ", model-labelled" if any(each.model_labelled for each in self._results) else ""
            axes.set_ylabel(f"{shorten(self._attribute, 20)} {self._lead.label}{labelled}")
            if together:
                alone = [self._named(datasets[0])] if len(datasets) == 1 else []
                if len(models) == 1:
                    alone.append(models[0])
                axes.set_title(shorten(", ".join(alone)) or "Selected dimensions")
            else:
                limit = 17 if len(self._datasets) > 16 else 22
                axes.set_title(self._named(datasets[0], "\n", limit), size=7.5)

        if together:
            return Block([partial(panel, self._datasets)], columns=1, height=1.6)
        count = len(self._datasets)
        columns = count if count <= 4 else 3 if count <= 6 else 4 if count <= 16 else 6
        height = 1.2 if count <= 4 else 0.8 if count <= 16 else 0.5
        return Block([partial(panel, [name]) for name in self._datasets], columns, height, shared=True)

    def _named(self, dataset: str, gap: str = " ", limit: int = 24) -> str:
        """A dataset's label, with its values if the datasets' differ."""
        if self._alike:
            return shorten(dataset, limit)
        own = (each for each in self._results if each.dataset_name == dataset)
        values = dict.fromkeys(value for each in own for value in each.values)
        return f"{shorten(dataset, limit)}{gap}({shorten(', '.join(values), limit)})"

    def _picked(self, results: list[StudyResult]) -> list[StudyResult]:
        chosen = set(map(id, self._chosen))
        return [each for each in results if id(each) in chosen]

    def _along_dimensions(self, axes: Axes, results: list[StudyResult], style: dict[str, Any]) -> None:
        seeds = at_last_step(self._picked(results))
        curve = {
            step: mean_of(estimate(each.curves, each.intervals, self._lead.name, step) for each in seeds)
            for step in range(1, most_steps(seeds) + 1)
        }
        _draw_estimates(axes, curve, **style)
        step_axes(axes, self._k, "")

    def _along_axis(self, axes: Axes, results: list[StudyResult], style: dict[str, Any]) -> None:
        self._label_axis(axes)
        picked = self._picked(results)
        places = group_by(picked if self.over_training else results, self._place)
        curve = {
            x: mean_of(estimate(r.curves, r.intervals, self._lead.name) for r in seeds)
            for x, seeds in places.items()
        }
        has_one_place = not results[0].lineage if self.over_training else len(curve) == 1
        if has_one_place:
            # A model with one layer, such as static vectors, is drawn as a level line.
            (level,) = curve.values()
            everywhere = [self._place(r) for r in self._results if r.lineage or self.by_layer]
            _draw_estimates(
                axes, dict.fromkeys((min(everywhere), max(everywhere)), level), **style, marker=""
            )
        else:
            _draw_estimates(axes, curve, **style, marker="o", ms=2.5 if len(self._datasets) <= 16 else 0)
            if self.by_layer and picked[0].on_dev is not None:
                layers = sorted({each.layer for each in picked})
                axes.plot(layers, [curve[layer].mean for layer in layers], mec=style["color"], **_RING)

    def _place(self, result: StudyResult) -> int:
        return (result.training_step or 0) if self.over_training else result.layer

    def _label_axis(self, axes: Axes) -> None:
        places = sorted({self._place(each) for each in self._results})
        score_axes(axes, "Training step" if self.over_training else "Layer", "")
        axes.update_datalim([(places[0], 0), (places[-1], 0)])
        positive = [place for place in places if place]
        if self.over_training and positive and positive[-1] >= 30 * positive[0]:
            axes.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(positive[0])), linscale=0.5)
        elif len(places) == 1:
            axes.set(xticks=places, xlim=(places[0] - 1, places[0] + 1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if not self.has_axis:
            labels = {each.layer: str(each.layer_label) for each in self._results}
            axes.set_xticks(list(labels), labels.values())

    def _stops(self) -> Iterator[tuple[str, dict[tuple[str, int], int]]]:
        """For each model, its name and where on the horizontal axis each of its series and layers lies."""
        lines = group_by(self._results, lambda each: each.line)
        for line, results in lines.items():
            names = [shorten(line, 24)] if len(lines) > 1 else []
            if self.over_training:
                layer = common_layer(self._picked(results))
                results = [each for each in results if each.layer == layer and each.lineage]
                names += [each.layer_phrase for each in results[:1]]
            stops = {(each.series, each.layer): self._place(each) for each in results}
            yield "".join(f", {name}" for name in names), stops

    def _overlaps(self) -> Iterator[Panel]:
        families = [each for each in self._summary.overlaps if each.attribute == self._attribute]
        for name, stops in self._stops():
            if pairs := {stops[f.series, f.layer]: f.pairs for f in families if (f.series, f.layer) in stops}:
                yield partial(self._draw_overlap, dict(sorted(pairs.items())), f"Overlap{name}")

    def _draw_overlap(self, pairs: dict[int, list[Overlap]], title: str, axes: Axes) -> None:
        """One pair with the range of its seeds, or a dot for each of many pairs and their mean."""
        places, everything = list(pairs), [(x, pair) for x, group in pairs.items() for pair in group]
        self._label_axis(axes)
        _draw_chance(axes, pairs)
        _draw_favoured(axes, pairs)
        many = len(everything) > len(places)
        means = [fmean(pair.shared for pair in group) for group in pairs.values()]
        axes.plot(places, means, color="black", label="Mean over pairs" if many else "", zorder=3 + many)
        xs = np.array([x for x, _ in everything], float)
        counts = np.array([pair.shared for _, pair in everything])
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
        self._label_shared(axes, title + ("" if self._alike else ", values differ"))

    def _label_shared(self, axes: Axes, title: str) -> None:
        axes.set(title=title, ylabel=f"Shared, of {self._k}")
        axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

    def _retained(self) -> Iterator[Panel]:
        """How much of its final selection a model over training already has."""
        earlier = [(one, last) for one, last in paired_with_last_step(self._chosen) if one is not last]

        def panel(title: str, pairs: list[tuple[StudyResult, StudyResult]], axes: Axes) -> None:
            found = [(self._place(one), overlap(one.dataset_name, "", one, last)) for one, last in pairs]
            self._label_axis(axes)
            _draw_chance(axes, {x: [pair] for x, pair in sorted(found, key=lambda each: each[0])})
            for dataset, own in group_by(found, lambda each: each[1].first).items():
                seeds = sorted(group_by(own, lambda each: each[0]).items())
                counts = {x: [pair.shared for _, pair in group] for x, group in seeds}
                ink = colour(self._datasets.index(dataset) if len(self._datasets) <= _MOST_LINES else 0)
                label = self._named(dataset) if 1 < len(self._datasets) <= _MOST_LINES else ""
                axes.plot(list(counts), list(map(fmean, counts.values())), "o-", color=ink, label=label)
                low, high = ([end(each) for each in counts.values()] for end in (min, max))
                axes.vlines(list(counts), low, high, color=ink, lw=0.6)
            self._label_shared(axes, title)

        lines = group_by(earlier, lambda pair: pair[0].line)
        for line, pairs in lines.items():
            name = f", {shorten(line, 24)}" if len(lines) > 1 else ""
            yield partial(panel, f"Overlap with last step{name}", pairs)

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
        self._label_axis(axes)
        for position, (way, style) in enumerate(_WAYS.items()):
            if curve := {x: score for x, each in places.items() if (score := mean_transfer(each, way))}:
                apart = 0.2 * (position - 1.5) if len(places) == 1 else 0
                _draw_estimates(axes, {x + apart: score for x, score in curve.items()}, **style, ms=2.5)
        axes.set(
            title=title + ("" if self._alike else ", values differ"),
            ylabel=f"{self._lead.label} on the target",
        )

    def _matrices(self, *, transfer: bool) -> Block:
        """Every pair at one layer. All of a study's maps of overlap have one scale."""
        panels: list[Panel] = []
        most = most_shared(self._summary.overlaps)
        for series, results in group_by(at_last_step(self._chosen), lambda each: each.series).items():
            key = series, self._attribute, common_layer(results)
            family = fullest(self._summary.overlaps_of(series, self._attribute))
            if family and len(self._datasets) > 2:
                phrase = probed_at(self._results, series, family.layer).layer_phrase
                where = f"{shorten(series, 22)}, {phrase}" + ("" if self._alike else "\nValues differ")
                panels.append(partial(draw_shared, family.pairs, where, most))
            moved = [t for t in self._summary.transfers if (t.series, t.attribute, t.layer) == key]
            if transfer and moved:
                panels += [
                    partial(
                        draw_transferred,
                        self._datasets,
                        moved,
                        way,
                        score,
                        probed_at(results, series, key[2]).layer_phrase,
                    )
                    for score in results[0].curves.against_chance
                    for way in ("refitted", "unchanged")
                ]
        return block_of_maps(panels, len(self._datasets))


def _page(*blocks: Block) -> Figure:
    """A figure for print, and so without a title. A lone panel of lines is as wide as a column."""
    heights = [block.height for block in blocks for _ in block.panels]
    return compose(
        "", *blocks, width=COLUMN if len(heights) == 1 and heights[0] <= 2 else PAGE, lettered=True
    )


def _draw_chance(axes: Axes, pairs: Mapping[int, list[Overlap]]) -> None:
    ranges = [[pair.chance_range for pair in group if pair.chance_range] for group in pairs.values()]
    # A little wider than the counts, so that a range of 0 to 0 still shows.
    low, high = [np.min(each) - 0.1 for each in ranges], [np.max(each) + 0.1 for each in ranges]
    # Leave room above, or the band of chance could fill the panel.
    axes.update_datalim([(0, 1.5 * max(high))], updatex=False)
    if len(set(low)) == len(set(high)) == 1:
        axes.axhspan(low[0], high[0], color="#e2e2e2", lw=0, label="Chance (95%)")
    else:
        axes.fill_between(list(pairs), low, high, step="mid", color="#e2e2e2", lw=0, label="Chance (95%)")


def _draw_favoured(axes: Axes, pairs: Mapping[int, list[Overlap]]) -> None:
    means = {
        x: fmean(counts)
        for x, group in pairs.items()
        if (counts := [pair.expected_favoured for pair in group if pair.expected_favoured is not None])
    }
    if means:
        axes.plot(
            list(means),
            list(means.values()),
            "_--",
            ms=10 if len(means) == 1 else 3,
            color=colour(4),
            label="Different attributes",
        )


def _draw_estimates(axes: Axes, curve: Mapping[Any, Estimate], **style: Any) -> None:
    draw_estimates(axes, curve, **style)
    axes.axhline(0, color=GREY, lw=0.5, zorder=0)


_THINNEST_BAR = 0.005


def titled(title: str, results: Sequence[StudyResult]) -> str:
    marks = []
    if any(result.model_labelled for result in results):
        marks.append("model-labelled")
    if not same_values(results):
        marks.append("values differ")
    return f"{title} ({', '.join(marks)})" if marks else title


def mean_curves_figure(results: Sequence[StudyResult]) -> Figure:
    """Each score's mean against the number of dimensions, a line for each series."""

    def panel(score: Score, axes: Axes) -> None:
        for index, (label, group) in enumerate(_by_series(results).items()):
            draw_line(axes, mean_curve(group, score.name), **line_style(index, label))
        step_axes(axes, most_steps(results), score.label)
        if score.name not in ("accuracy", "lba"):
            axes.axhline(0, color=GREY, lw=0.5)

    panels = [partial(panel, score) for score in results[0].headlines]
    return compose(titled("Mean over datasets and attributes", results), Block(panels, 3, 1.9))


def bars_figure(results: Sequence[StudyResult], by: Callable[[StudyResult], str], title: str) -> Figure:
    """The leading score's mean per group, at 2, 10 and 50 dimensions. A panel per series, a row per group."""
    series, steps, score = _by_series(results), milestones(results), results[0].headlines[0]
    groups = group_by(results, by)
    order = sorted(groups, key=lambda group: -mean_at(groups[group], score.name, steps[-1]))

    def panel(index: int, label: str, axes: Axes) -> None:
        present = group_by(series[label], by)
        places = [order.index(group) for group in present]
        # Each bar lies over the one for more dimensions.
        for step, shade in reversed(list(zip(steps, _shades(colour(index)), strict=False))):
            scores = [mean_at(group, score.name, step) for group in present.values()]
            axes.barh(places, scores, height=0.75, color=shade)
        for step, shade in zip(steps, _shades("#333333"), strict=False):
            axes.fill([], [], color=shade, label=counted_as(step, "dimension"))
        for place, group in enumerate(order):
            last = mean_at(present[group], score.name, steps[-1]) if group in present else None
            if last is None or last < _THINNEST_BAR:
                axes.text(
                    0.02,
                    place,
                    "no result" if last is None else f"{last:z.2f}",
                    va="center",
                    color=GREY,
                    size=7,
                )
        name_rows(axes, order)
        axes.set(xlim=(0, 1), xlabel=score.label, title=shorten(label, 26 if len(series) > 2 else 42))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "", "0.5", "", "1"])
        axes.grid(axis="x")

    panels = [partial(panel, *each) for each in enumerate(series)]
    return compose(titled(title, results), Block(panels, 4, 0.17 * len(order) + 0.1, 1.5, shared=True))


def raw_against_best_figure(results: Sequence[StudyResult]) -> Figure:
    """One series' leading score beside its running maximum, a panel per dataset: how much the maximum hides."""
    (label,), lead = _by_series(results), results[0].curves.lead

    def panel(dataset: str, group: list[StudyResult], axes: Axes) -> None:
        for index, score in enumerate(with_maxima([lead])):
            draw_line(axes, mean_curve(group, score.name), **line_style(index, score.label))
        step_axes(axes, most_steps(results), lead.label)
        axes.set_title(shorten(dataset, 22))

    panels = [partial(panel, *each) for each in group_by(results, lambda each: each.dataset_name).items()]
    block = Block(panels, 4 if len(panels) <= 16 else 6, 1 if len(panels) > 2 else 1.7, 1.25, shared=True)
    return compose(titled(f"{label}: mean over attributes", results), block)


def _by_series(results: Sequence[StudyResult]) -> dict[str, list[StudyResult]]:
    """The results by series and layer. A static model's only layer goes unnamed."""
    named = {}
    for series, group in group_by(results, lambda each: each.series).items():
        phrase, *others = {each.layer_phrase for each in group}
        named[series + (", chosen layers" if others else f", {phrase}" if group[0].layer else "")] = group
    return named


def _shades(full: str) -> list[str]:
    """From dark to light, which needs no colour vision."""
    ink = 1 - np.array(to_rgb(full))
    return [to_hex(1 - ink * strength) for strength in (1, 0.6, 0.3, 0.15)]
