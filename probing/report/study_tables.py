"""A study's tables: for the terminal and the report, as CSV, and as LaTeX."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING

from probing.report.rows import (
    Row,
    estimate_columns,
    identity_columns,
    origin_columns,
    probed_at,
    summary_rows,
    tidy_rows,
)
from probing.report.verdict import explained, listed_values, score_cells, sufficient, with_values
from probing.report.view import Cell, Link, Table
from probing.schema.curves import HEADLINES, Score, with_maxima
from probing.stats.aggregates import Estimate, estimate, group_by, mean_of, most_steps, steps_up_to
from probing.stats.overlap import SIGNIFICANCE, Overlap, overlap
from probing.studies.summary import (
    Omission,
    SeriesMeans,
    StudyResult,
    Transfer,
    at_chosen_layers,
    at_last_step,
    common_layer,
    mean_transfer,
    paired_with_last_step,
    same_values,
)
from probing.wording import in_ranges

if TYPE_CHECKING:
    from probing.outcomes.study import StudyOutcome


_FEW_SEEDS = 4
_TRANSFERS = ("unchanged", "refitted", "random")


@dataclass(frozen=True)
class Line:
    """One model, attribute and dataset at its chosen layer, over the seeds."""

    results: list[StudyResult]
    overlaps: list[Overlap]
    """With each other dataset."""
    transfers: list[Transfer]
    """From the other datasets."""

    def score(self, score: Score) -> Estimate:
        return mean_of(estimate(each.curves, each.intervals, score.name) for each in self.results)

    @property
    def layers(self) -> list[str]:
        return list(
            dict.fromkeys(str(each.layer_label) for each in sorted(self.results, key=lambda r: r.layer))
        )

    @property
    def shared(self) -> float:
        return fmean([pair.shared for pair in self.overlaps] or [math.nan])

    @property
    def chance(self) -> float:
        return fmean([pair.expected for pair in self.overlaps] or [math.nan])


class MainTable:
    def __init__(self, outcome: "StudyOutcome") -> None:
        self.outcome, self.chosen = outcome, at_chosen_layers(outcome.results)
        summary, named = outcome.summary, [name.casefold() for name in outcome.settings.attributes]
        by_attribute = group_by(self.chosen, lambda each: each.attribute)
        self.attributes = sorted(
            by_attribute,
            key=lambda name: named.index(name.casefold()) if named else -len(by_attribute[name]),
        )
        """In the request's order, or else from the most widely probed."""
        overlaps = {(each.series, each.attribute, each.layer): each.pairs for each in summary.overlaps}
        transfers = group_by(summary.transfers, lambda t: (t.series, t.attribute, t.layer, t.target, t.seed))

        def line(results: list[StudyResult]) -> Line:
            series, attribute, name = results[0].series, results[0].attribute, results[0].dataset_name
            pairs = overlaps.get((series, attribute, common_layer(results)), [])
            keys = ((series, attribute, each.layer, name, each.seed or 0) for each in results)
            return Line(
                results,
                [pair for pair in pairs if name in (pair.first, pair.second)],
                [each for key in keys for each in transfers.get(key, [])],
            )

        self.blocks = [
            list(map(line, group_by(block, lambda each: (each.dataset_name, each.series)).values()))
            for attribute in self.attributes
            for block in group_by(by_attribute[attribute], lambda each: each.line).values()
        ]
        """The lines of one attribute and model."""
        self._scores = " or ".join(dict.fromkeys(each.curves.lead.label for each in self.chosen))
        self._lines = [line for block in self.blocks for line in block]
        self._pairs = [pair for family in summary.overlaps for pair in family.pairs]
        self._has_favoured = any(pair.p_favoured is not None for pair in self._pairs)
        self._one_partner = all(len(line.overlaps) <= 1 for line in self._lines)
        everything = group_by(outcome.results, lambda each: each.attribute)
        self._alike = {attribute: same_values(results) for attribute, results in everything.items()}

    def rows(self) -> Iterator[Row]:
        for line in self._lines:
            first, pairs = line.results[0], line.overlaps
            row: Row = {
                "attribute": first.attribute,
                "series": first.series,
                "dataset": first.dataset_name,
                "values": " / ".join(dict.fromkeys(" ".join(each.values) for each in line.results)),
                "same_values": self._alike[first.attribute],
                "model_labelled": first.model_labelled,
                "seeds": len(line.results),
                "layer": " ".join(line.layers),
                "k": most_steps(line.results),
            }
            for score in first.curves.headlines:
                row |= estimate_columns(score.name, line.score(score))
                if reference := score.reference:
                    row[reference.name] = fmean(getattr(each, reference.name) for each in line.results)
            if pairs:
                row |= {"shared": line.shared, "chance": line.chance, "pairs": len(pairs)}
                row |= {"pairs_above_chance": sum(pair.significant for pair in pairs)}
                if self._has_favoured:
                    row |= {"pairs_above_favoured": sum(pair.specific for pair in pairs)}
                if self._one_partner:
                    row |= pairs[0].model_dump(include={"p_holm", "p_favoured_holm"})
            for way in _TRANSFERS if line.transfers else ():
                row |= estimate_columns(way, mean_transfer(line.transfers, way))
            yield row

    @property
    def column_groups(self) -> list[tuple[str, list[str]]]:
        tests = ["p", "p fav."] if self._one_partner else ["Sig.", "Sig. fav."]
        groups = [("", ["Dataset", "Layer", self._scores])]
        if self._pairs:
            groups.append(("Dimensions shared", ["Count", "Chance", *tests[: 1 + self._has_favoured]]))
        if self.outcome.summary.transfers:
            groups.append((f"Transfer to this dataset ({self._scores})", [way.title() for way in _TRANSFERS]))
        return groups

    def heading(self, block: list[Line]) -> str:
        first = block[0].results[0]
        values = listed_values(first) if self._alike[first.attribute] else "values differ†"
        return f"{with_values(first.attribute, values)}, {first.line}" + (
            ", model-labelled" if first.model_labelled else ""
        )

    def cells(self, line: Line) -> list[str]:
        first, layers, pairs = line.results[0], line.layers, line.overlaps
        name = first.dataset_name + (f", step {first.training_step}" if first.lineage else "")
        if not self._alike[first.attribute]:
            name += f" ({' / '.join(dict.fromkeys(map(listed_values, line.results)))})"
        shown = ", ".join(layers) if len(layers) < 4 else f"{layers[0]}–{layers[-1]}"
        cells = [name, shown, _with_margin(line.score(first.curves.lead))]
        if self._pairs:
            counts = f"{line.shared:.{0 if self._one_partner else 1}f}", f"{line.chance:.1f}"
            cells += counts if pairs else ("–", "–")
            cells.append(self._verdict([pair.p_holm for pair in pairs if pair.encoded]))
            if self._has_favoured:
                cells.append(self._verdict([pair.p_favoured_holm for pair in pairs if pair.encoded]))
        if self.outcome.summary.transfers:
            cells += (_with_margin(mean_transfer(line.transfers, way)) for way in _TRANSFERS)
        return cells

    def _verdict(self, p_values: Sequence[float | None]) -> str:
        if not (known := [p for p in p_values if p is not None]):
            return "–"
        if not self._one_partner:
            return f"{sum(p < SIGNIFICANCE for p in known)}/{len(known)}"
        return "<0.001" if known[0] < 0.001 else f"{known[0]:.{3 if known[0] < 0.1 else 2}f}"

    @property
    def intervals(self) -> str:
        """A sentence on how the scores and their intervals were computed."""
        settings, first = self.outcome.settings, self.chosen[0]
        tested = bool(settings.bootstrap)
        if len(settings.seeds) < 2:
            return "Intervals are 95%, from resampling the test set." if tested else ""
        drawn = [f"the splits by {settings.split_by}"] if settings.split_by != "treebank" else []
        if not drawn and any(len({each.test_hash for each in line.results}) > 1 for line in self._lines):
            drawn.append("the splits that a dataset lacks")
        if first.train_share < 1:
            drawn.append(f"{first.train_share:.0%} of the training data")
        return (
            f"Means over {len(settings.seeds)} seeds, each of which redraws {' and '.join(drawn)}; 95% intervals "
            f"cover the seeds{' and the sampling of the test set' if tested else ''}."
        ) + (
            " So few seeds say little of their spread, which widens the intervals."
            if len(settings.seeds) < _FEW_SEEDS
            else ""
        )

    @property
    def caption(self) -> str:
        several = len(self.chosen) < len(self.outcome.results)
        on_dev = all(each.on_dev is not None for each in self.chosen if each.layer)
        how = "that is best on dev" + ("" if on_dev else " (the deepest, where there is no dev score)")
        other = "the other dataset" if self._one_partner else "another dataset, on average"
        parts = [
            f"Test {self._scores} with {most_steps(self.chosen)} selected dimensions"
            f"{f', at the layer {how}' if several else ''}.",
            self.intervals,
        ]
        if self._pairs:
            median = " (median seed)" if len(self.outcome.settings.seeds) > 1 else ""
            test = "p:" if self._one_partner else f"Sig.: pairs with p < {SIGNIFICANCE} in an"
            favoured = (
                "; fav.: against the overlap between different attributes" if self._has_favoured else ""
            )
            parts.append(
                f"Count: dimensions also selected for {other}{median}. {test} exact test against a random choice, "
                f"Holm-adjusted over all {len(self._pairs):,} tests of the study{favoured}."
            )
        if self.outcome.summary.transfers:
            parts.append(
                f"Transfer: the probe of {other}{'' if self._one_partner else ','} unchanged; a probe refitted on its "
                "dimensions; and one on random dimensions."
            )
        if not all(self._alike.values()):
            parts.append("† These rows have different values, so they do not measure the same task.")
        return " ".join(filter(None, parts))

    def _tests(self, block: list[Line]) -> list[tuple[int, Overlap]]:
        """Every pair of datasets at every layer, with that layer. Over training, at the last step."""
        last = at_last_step([line.results[0] for line in block])[0]
        families = self.outcome.summary.overlaps_of(last.series, last.attribute)
        return [(family.layer, pair) for family in families for pair in family.pairs]

    def footing(self, block: list[Line]) -> str:
        """A block's footer: the layers at which overlap is significant, which need not be those that score best."""
        tests = self._tests(block)
        if len({layer for layer, _ in tests}) < 2:
            return ""
        text = f"Overlap is significant {_where(tests, lambda pair: pair.significant)}"
        if specific := _where_specific(tests):
            text += f" (fav.: {specific})"
        return text + (", at the last step" if block[0].results[0].lineage else "")

    def findings(self, attribute: str) -> Iterator[str]:
        """For each model, whether the datasets share dimensions, and where."""
        for block in self.blocks:
            first = block[0].results[0]
            if first.attribute != attribute or not (tests := self._tests(block)):
                continue
            names = list(dict.fromkeys(name for _, pair in tests for name in (pair.first, pair.second)))
            who = " and ".join(names) if len(names) == 2 else "datasets"
            joint = f"among {first.layer_phrase}" if first.layer_widths else ""
            claim = f"share significantly more {attribute} dimensions than chance"
            if any(pair.significant for _, pair in tests):
                claim += f" {_where(tests, lambda pair: pair.significant, joint)}"
            else:
                claim = f"do not {claim} {joint or 'at any probed layer'}"
            text = f"In {first.line}{', at its last step' if first.lineage else ''}, {who} {claim}."
            if not all(pair.encoded for _, pair in tests):
                empty = _where(tests, lambda pair: not pair.encoded, joint)
                text += f" Overlap does not count where a probe found next to nothing: {empty}."
            if specific := _where_specific(tests, joint):
                text += f" Allowing for dimensions that any attribute favours: {specific}."
            yield text + ("" if self._alike[attribute] else " The datasets were probed on different values.")


def _where_specific(tests: list[tuple[int, Overlap]], joint: str = "") -> str:
    """Where overlap is specific to this attribute.

    Empty unless some is significant and another attribute was probed.
    """
    if any(pair.significant and pair.p_favoured is not None for _, pair in tests):
        return _where(tests, lambda pair: pair.specific, joint)
    return ""


def _where(tests: list[tuple[int, Overlap]], passes: Callable[[Overlap], bool], joint: str = "") -> str:
    """The layers at which some test passes, in words. `joint` names them where they were searched together."""
    passed = [(layer, pair) for layer, pair in tests if passes(pair)]
    if not passed:
        return f"not {joint}" if joint else "at no probed layer"
    some, every = (len({(pair.first, pair.second) for _, pair in each}) for each in (passed, tests))
    layers = sorted({layer for layer, _ in passed})
    place = joint or f"at {'layers' if len(layers) > 1 else 'layer'} {in_ranges(layers)}"
    return f"in {some} of {every} pairs, {place}" if every > 1 else place


def _with_margin(score: Estimate | None) -> str:
    """The score ± the wider side of its interval, or with both ends where that side would reach past 1."""
    if score is None:
        return "–"
    margin = [abs(end - score.mean) for end in (score.low, score.high) if end is not None]
    text = f"{score.mean:z.2f}"
    if margin and round(score.mean + max(margin), 2) > 1:
        text += f" ({score.low:z.2f}–{score.high:z.2f})"
    elif margin:
        text += f" ±{max(0.01, *margin):.2f}"
    return text.replace("-", "−")


_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"±": r"$\pm$", "−": "$-$", "–": "--", "†": r"\dag{}", "…": r"\dots{}"},
}


def as_latex(table: MainTable) -> str:
    width = sum(len(names) for _, names in table.column_groups)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table*}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}",
        r"\toprule",
        *_header(table.column_groups),
        *_body(table, width),
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{_escaped(table.caption)}}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _header(groups: list[tuple[str, list[str]]]) -> Iterator[str]:
    rules, start = [], 1
    for title, names in groups:
        if title:
            rules.append(rf"\cmidrule(l){{{start}-{start + len(names) - 1}}}")
        start += len(names)
    if rules:
        yield _row(_across(len(names), "c", _escaped(title)) for title, names in groups)
        yield " ".join(rules)
    yield _row(re.sub(r"^p\b", "$p$", name) for _, names in groups for name in names)


def _body(table: MainTable, width: int) -> Iterator[str]:
    for block in table.blocks:
        yield r"\midrule"
        yield _row([_across(width, "l", rf"\emph{{{_escaped(table.heading(block))}}}")])
        for name, *cells in map(table.cells, block):
            yield _row([_stacked(name), *map(_escaped, cells)])
        if footing := table.footing(block):
            yield _row([_across(width, "l", _escaped(footing))])


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _across(columns: int, alignment: str, text: str) -> str:
    return rf"\multicolumn{{{columns}}}{{{alignment}}}{{{text}}}"


def _stacked(text: str) -> str:
    """A long name on several lines, so that the table still fits the page."""
    parts = [_escaped(part) for part in textwrap.wrap(text, 16)]
    return parts[0] if len(parts) == 1 else r"\shortstack[l]{" + r"\\".join(parts) + "}"


def _escaped(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def study_tables(outcome: "StudyOutcome") -> dict[str, list[Row]]:
    return {
        "curves": tidy_rows(outcome.results),
        "results": summary_rows(outcome.results),
        "overlap": list(_overlap_rows(outcome)),
        "transfer": [_transfer_row(each, outcome) for each in outcome.summary.transfers],
        "training": [_training_row(*pair) for pair in paired_with_last_step(outcome.results)],
    }


def _overlap_rows(outcome: "StudyOutcome") -> Iterator[Row]:
    values = {(r.series, r.attribute, r.dataset_name): " ".join(r.values) for r in reversed(outcome.results)}
    for family in outcome.summary.overlaps:
        layer = probed_at(outcome.results, family.series, family.layer).layer_label
        for pair in family.pairs:
            cells = {
                name: " ".join(map(str, cell)) if isinstance(cell, list | tuple) else cell
                for name, cell in pair
            }
            yield {
                **family.model_dump(exclude={"pairs"}),
                "layer": layer,
                **cells,
                "first_values": values[family.series, family.attribute, pair.first],
                "second_values": values[family.series, family.attribute, pair.second],
            }


def _transfer_row(transfer: Transfer, outcome: "StudyOutcome") -> Row:
    ways = ("unchanged", "refitted", "own", "random")
    row = transfer.model_dump(exclude={*ways, "further"}) | {"values": " ".join(transfer.values)}
    row["layer"] = probed_at(outcome.results, transfer.series, transfer.layer).layer_label
    for way in ways:
        row |= estimate_columns(way, getattr(transfer, way))
    for score, way in product(transfer.further, ways):
        row |= estimate_columns(f"{way}_{score}", transfer.scored(way, score))
    return row


def _training_row(result: StudyResult, last: StudyResult) -> Row:
    kept, lead = overlap("", "", result, last), result.curves.lead.name
    return {
        **identity_columns(result),
        **origin_columns(result),
        **estimate_columns(lead, estimate(result.curves, result.intervals, lead)),
        "shared_with_last_step": kept.shared,
        "chance": kept.expected,
    }


EARLY_STEPS = (2, 10)


def transfer_tables(main: MainTable) -> Iterator[Table]:
    """For each attribute and model, every pair by the score that shows an inversion."""
    for block in main.blocks:
        score = block[0].results[0].curves.against_chance[-1]
        rows: dict[str, dict[str, Cell]] = {}
        names = dict.fromkeys(each.target for line in block for each in line.transfers)
        for line in block:
            for source, seeds in group_by(line.transfers, lambda each: each.source).items():
                target, further = seeds[0].target, score.name if score.name in seeds[0].further else None
                for name, way in ((source, "unchanged"), (target, "own")):
                    row = rows.setdefault(name, {"From": name} | {f"To\n{each}": None for each in names})
                    row[f"To\n{target}"] = mean_transfer(seeds, way, further)
        if rows and not block[0].results[0].lineage:
            yield Table(
                [rows[name] for name in names if name in rows],
                title=f"{main.heading(block)}: {score.label} of each dataset's probe, unchanged, on each dataset",
                caption=f"At the target's chosen layer. Well under {score.chance or 0:g}, the label inverts.",
            )


def means_table(outcome: "StudyOutcome", *, wide: bool = False) -> Table:
    """The leading score of each series and layer. A wide table has every mean."""
    rows = []
    for means in outcome.summary.means:
        marks = (" (model-labelled)" if means.model_labelled else "") + (
            " (values differ)" if means.same_values is False else ""
        )
        row: dict[str, Cell] = {
            "Mean of": means.series + marks,
            "Layer": probed_at(outcome.results, means.series, means.layer).layer_label,
            "Results": means.results,
        }
        curves = mean_curves(means)
        shown = next(
            each for each in outcome.results if each.series == means.series and each.curves.lead in curves
        )
        lead = shown.headlines[0]
        last = max(curves[lead])
        row |= {f"{lead.label}@{step}": curves[lead].get(step) for step in steps_up_to(last, EARLY_STEPS)}
        if (zeros := getattr(means, f"zero_{lead.name}", None)) is not None:
            row[f"With {lead.label} 0"] = zeros
        if wide:
            row |= {f"{score.label}@{last}": curve[last] for score, curve in curves.items()}
            references = (
                score.reference for score in HEADLINES if score.reference and (score.best in curves)
            )
            row |= {each.label: getattr(means, each.name) for each in references}
            reached = ", ".join(str(count) for count in means.dimensions_to_reach.values() if count)
            row["Dimensions for 50, 90, 95% of the best"] = reached or None
        rows.append(row)
    return Table(
        rows, caption="\n".join(map(explained, dict.fromkeys(r.headlines[0] for r in outcome.results)))
    )


def results_tables(outcome: "StudyOutcome", reports: dict[int, str]) -> dict[str, Table]:
    """Every result, by series. `reports` has the address of each member's own."""
    steps = most_steps(outcome.results)

    def row(result: StudyResult) -> dict[str, Cell]:
        return {
            "Dataset": Link(result.dataset_name, reports[result.member]),
            "Attribute": with_values(result.attribute, listed_values(result))
            + (", model-labelled" if result.model_labelled else ""),
            "Seed": result.seed,
            "Layer": result.layer_label,
            "First": result.dimension_names[0],
            "Suffice": sufficient(result),
            **score_cells(result, steps),
        }

    by_series = group_by(outcome.results, lambda result: result.series)
    return {series: Table(list(map(row, results))) for series, results in by_series.items()}


def mean_curves(means: SeriesMeans) -> dict[Score, dict[int, float]]:
    """Each score that was averaged, by number of dimensions."""
    return {score: curve for score in with_maxima(HEADLINES) if (curve := getattr(means, score.name, None))}


def omitted(title: str, omissions: Iterable[Omission]) -> list[str]:
    return [
        f"{title}: {' · '.join(filter(None, (each.dataset, each.series)))}: {each.reason}"
        for each in omissions
    ]
