"""Patching's outcome as tables and remarks, and as tidy rows."""

from collections.abc import Iterator

from probing.report.rows import Row, with_interval
from probing.report.view import Cell, Table, View, left_out
from probing.schema.patches import SCORES, Interval, PatchedRanking, PatchOutcome, PatchResult
from probing.stats.aggregates import steps_up_to
from probing.stats.replicates import Estimate
from probing.wording import listing


def patch_view(outcome: PatchOutcome) -> View:
    first = outcome.results[0]
    return View(
        f"{outcome.name}, {outcome.settings.model}: {outcome.method} at position {outcome.position}\n"
        f"{outcome.train_pairs:,} training pairs; {first.pairs:,} test pairs, of which the model gets "
        f"{first.wrong:,} wrong",
        [Table(patch_lines(result), title=result.place) for result in outcome.results],
        findings=[circuit_sentences(first)] if len(outcome.results) == 1 else [],
        remarks=[
            *left_out(outcome.skipped, "pair"),
            *outcome.notes,
            *(f"Warning ({each.place}): {text}" for each in outcome.results for text in each.warnings),
        ],
    )


def circuit_sentences(result: PatchResult) -> str:
    """Both halves of the claim, and what is encoded beside what is used."""
    effect = result.rankings["effect"]
    count, unit = len(effect.dimensions), "feature" if result.sae_revision else result.unit

    def reaching(score: str) -> str:
        if size := effect.smallest[score]:
            return f"{size} of them reach{'es' * (size == 1)} 0.8"
        return "that is short of 0.8"

    first = f"the first {count} {unit}s" if count > 1 else f"the first {unit}"
    sentences = [f"Patching {first} by effect recovers {effect.recovery[-1]:.2f}"]
    if "recovery" in effect.smallest:
        sentences[0] += f"; {reaching('recovery')}"
    if effect.faithfulness:
        kept = f"Keeping only those, with the rest patched, preserves {effect.faithfulness[-1]:.2f}"
        sentences.append(f"{kept}; {reaching('faithfulness')}")
    if (shared := result.also_probed) is not None:
        sentences.append(
            f"The probe also chose {len(shared)} of them{': ' * bool(shared)}{listing(shared, 5)}"
        )
    if (probe := result.rankings.get("probe")) and probe.recovery:
        size = min(len(probe.recovery), len(chance := result.rankings["random"].recovery))
        own, drawn = (f"{curve[size - 1]:z.2f}" for curve in (probe.recovery, chance))
        sentences.append(f"Patching the probe's own {size} recovers {own}, and as many at random {drawn}")
    return " ".join(f"{sentence}." for sentence in sentences)


def patch_lines(result: PatchResult) -> list[dict[str, Cell]]:
    """The whole site, and a few sizes of each ranking. A column that no ranking has is left out."""
    size, whole = f"{result.unit.title()}s", result.whole
    lines: list[dict[str, Cell]] = [
        {
            "Ranking": "whole",
            size: result.width,
            "NMI": None,
            "Recovery": _estimate(whole.recovery, whole.recovery_interval),
            "Flipped": _estimate(whole.flipped, whole.flipped_interval),
        }
    ]
    for name, each in result.rankings.items():
        for step in steps_up_to(len(each.dimensions), (10,)):
            line: dict[str, Cell] = {
                "Ranking": name,
                size: step,
                "NMI": each.nmi[step - 1] if each.nmi else None,
            }
            line |= {score.title(): _estimate(*point) for score, point in _points(each, step - 1).items()}
            lines.append(line | {"First": " ".join(each.dimension_names[:3])})
    filled = {heading for line in lines for heading, cell in line.items() if cell is not None}
    return [{heading: cell for heading, cell in line.items() if heading in filled} for line in lines]


def _points(ranking: PatchedRanking, at: int) -> dict[str, tuple[float, Interval | None]]:
    curves = {score: (getattr(ranking, score), getattr(ranking, f"{score}_intervals")) for score in SCORES}
    return {
        score: (curve[at], intervals and intervals[at])
        for score, (curve, intervals) in curves.items()
        if curve
    }


def _estimate(share: float, interval: Interval | None) -> Estimate:
    low, high = interval or (None, None)
    return Estimate(mean=share, low=low, high=high)


def patch_rows(outcome: PatchOutcome) -> list[Row]:
    """For each layer: the whole site, and then each step of each ranking."""
    rows = []
    for result in outcome.results:
        place, whole = {"layer": result.layer, "site": result.site}, result.whole
        rows.append(
            place
            | {
                "ranking": "whole",
                "step": result.width,
                "dimension": None,
                "dimension_name": None,
                "nmi": None,
            }
            | with_interval("recovery", whole.recovery, whole.recovery_interval)
            | with_interval("flipped", whole.flipped, whole.flipped_interval)
            | with_interval("faithfulness", None, None)
        )
        for name, ranking in result.rankings.items():
            rows += [place | {"ranking": name} | step for step in _patched_steps(ranking)]
    return rows


def _patched_steps(ranking: PatchedRanking) -> Iterator[Row]:
    for at, dimension in enumerate(ranking.dimensions):
        row: Row = {"step": at + 1, "dimension": dimension, "dimension_name": ranking.dimension_names[at]}
        row["nmi"] = ranking.nmi[at] if ranking.nmi else None
        points = _points(ranking, at)
        for score in SCORES:
            row |= with_interval(score, *points.get(score, (None, None)))
        yield row
