"""Pairs → rankings from the training pairs → each patched on the test pairs. Does the model use what it encodes?"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from probing.cards.making import cards_on
from probing.data.inputs import Spans
from probing.data.tally import numbered
from probing.edit.pairs import Pairs, check_enough
from probing.edit.patched import PatchedBatch, Patcher
from probing.edit.positions import circuit_by_position, example_of, whole_by_position
from probing.edit.prompts import Prompter, Trial
from probing.edit.rankings import Ranked, Seen, Units, rank
from probing.edit.reruns import Editable
from probing.encoders.addresses import Layout
from probing.encoders.encoder import Encoder, Site
from probing.encoders.sae.formats import Sae, revision_of
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.outcomes.patch import PatchOutcome
from probing.probe.classes.target import Classes
from probing.progress import Progress, in_parts, no_progress
from probing.schema.cards import MOST_CARDS
from probing.schema.patches import (
    MOST_PLACED,
    PatchedRanking,
    PatchResult,
    PatchSettings,
    PatchUnit,
    Position,
    WholeSite,
)
from probing.schema.probe_options import ProbeOptions
from probing.schema.results import Software
from probing.stats.bootstrap import MIN_SENTENCES, Floats
from probing.stats.recovery import Resampling, Shares

_WEAK, _OVERSHOOT, _ENOUGH = 0.1, 2.0, 0.8
_MAPPED_PAIRS, _JOINT_PAIRS = 200, 500
# Keeping only some units takes a pass through every layer, so it is measured for the claim and its control.
_KEPT = ("effect", "random")


@dataclass(frozen=True)
class Patching:
    """A request, resolved."""

    name: str
    pairs: Pairs
    encoder: Encoder
    searches: Sequence[Sequence[Site]]
    """For each result, the sites that are ranked and patched together."""
    position: Position
    k: int
    unit: PatchUnit = "dimension"
    add_space: bool = True
    probed: Mapping[int, list[int]] = field(default_factory=dict)
    """By a result's deepest layer, the dimensions that a stored probe selected."""
    bootstrap: int = 1000
    seed: int = 0
    device: str = "auto"
    """Where the probe is fitted."""


def patch_sites(patching: Patching, shown: PatchSettings, progress: Progress = no_progress) -> PatchOutcome:
    pairs, model = patching.pairs, patching.encoder.language_model(progress)
    prompter, skipped = Prompter(model, add_space=patching.add_space), Counter(pairs.skipped)
    train, test = (prompter.trials(part, patching.position, skipped) for part in (pairs.train, pairs.test))
    check_enough(train, test, skipped)
    notes = [*pairs.notes, *prompter.notes(train), *model.runner.notes(patching.searches[0][0])]
    joint = len(patching.searches[0]) > 1
    if joint and len(train) > _JOINT_PAIRS:
        notes.append(f"The rankings come from an even sample of the {len(train):,} training pairs.")
        train = _sample(train, _JOINT_PAIRS)
    sample = _sample(train, _MAPPED_PAIRS)
    example = example_of(sample, model.tokenizer) if joint or len(patching.searches) > 1 else {}
    results = []
    parts = in_parts(progress, "patching", len(patching.searches))
    for sites, part in zip(patching.searches, parts, strict=True):
        editable = Editable(model, sites)
        layout = Layout(editable.widths, patching.encoder.namer)
        units = (
            Units.heads_of(layout, model.runner) if patching.unit == "head" else Units.dimensions_of(layout)
        )
        # A causal model's states are the same in both runs until the prefixes part.
        onward = (
            joint and patching.position == "all" and model.kind == "causal" and pairs.method == "interchange"
        )
        patcher = Patcher(editable, train, "onward" if onward else patching.position)
        ranked = rank(
            _reported(patcher.batches(train), part),
            units,
            Seen(pairs.classes, "training", is_sparse=bool(sites[0].sae)),
            patching.probed.get(sites[-1].layer),
            ProbeOptions(k=patching.k, device=patching.device),
            patching.seed,
        )
        result = _tested(patching, ranked, units, patcher, test, part)
        if joint:
            circuit = ranked.orders["effect"][:MOST_PLACED]
            placed: dict[str, Any] = {
                "circuit_by_position": circuit_by_position(circuit, units, patcher, sample)
            }
            if patching.unit == "dimension":
                addresses = list(map(layout.address, circuit[:MOST_CARDS]))
                placed["cards"] = cards_on(addresses, patching.encoder, _texts(sample), no_progress, model)
        else:
            placed = {"by_position": whole_by_position(example, editable, sample)}
        results.append(result.model_copy(update=placed))
    if ranked.others_are_neutral:
        notes.append(
            "The other prefixes do not turn the model's preference around, so they count as neutral: full recovery "
            "need not flip a decision."
        )
    return PatchOutcome(
        settings=shown,
        name=patching.name,
        data_hash=digest_of([list(map(astuple, part)) for part in (pairs.train, pairs.test)]),
        model_revision=patching.encoder.revision,
        software=Software.here(model.runner.device.type),
        method=pairs.method,
        position=patching.position,
        train_pairs=len(train),
        classes=pairs.classes,
        example=example if not joint or results[0].circuit_by_position else {},
        results=results,
        skipped=dict(skipped),
        notes=notes,
    )


def _sample(trials: list[Trial], most: int) -> list[Trial]:
    return trials[:: math.ceil(len(trials) / most)]


def _texts(trials: Iterable[Trial]) -> Spans:
    return Spans.of_whole_texts(sorted({text for trial in trials for text in trial.pair.group}))


def _reported(batches: Iterable[PatchedBatch], progress: Progress) -> Iterator[PatchedBatch]:
    """Each report of progress is a chance to cancel."""
    for batch in batches:
        progress("patching", 0, 1)
        yield batch


def _tested(
    patching: Patching, ranked: Ranked, units: Units, patcher: Patcher, test: list[Trial], progress: Progress
) -> PatchResult:
    orders, layout = ranked.orders, units.layout
    used = np.isin(units.owners, [unit for order in orders.values() for unit in order])
    fit = ranked.fit if patching.unit == "dimension" else None
    held_out = Seen(patching.pairs.classes if fit else [], "test", is_sparse=True, kept=used)
    ways = [(PatchedBatch.patched, name) for name in orders] + [(PatchedBatch.kept, name) for name in _KEPT]
    points = [
        (way, units.dimensions(orders[name][:size]))
        for way, name in ways
        for size in range(1, len(orders[name]) + 1)
    ]
    scores: list[Floats] = []  # (3 + points, pairs) for each batch
    groups: list[frozenset[str]] = []
    for batch in patcher.batches(test):
        rows = [batch.clean, batch.other, batch.patched()]
        for done, (way, dimensions) in enumerate(points):
            progress("patching", len(groups) + len(batch.trials) * done // len(points), len(test))
            rows.append(way(batch, dimensions))
        scores.append(np.stack(rows))
        held_out.add(batch)
        groups += [trial.pair.group for trial in batch.trials]
    (clean, other, emptied), *curves = np.split(
        np.hstack(scores), np.cumsum([3, *(len(orders[name]) for _, name in ways[:-1])])
    )
    if (clean - other).sum() <= 0:
        raise DimprobeError(
            "On average the model does not prefer the answers that these pairs call for, so there is no behaviour "
            "to explain. Check that the answers' columns are not swapped, or use another model.",
            field="pairs",
        )
    resampling = Resampling(numbered(groups), patching.bootstrap, patching.seed)

    def moved(patched: Floats) -> dict[str, Shares]:
        flips = (clean > 0) != (patched > 0)
        return {
            "recovery": resampling.shares(clean - patched, clean - other),
            "flipped": resampling.rates(flips),
        }

    alone = moved(emptied[None])
    whole = WholeSite.model_validate(
        {score: shares[0] for score, (shares, _) in alone.items()}
        | {f"{score}_interval": intervals and intervals[0] for score, (_, intervals) in alone.items()}
    )
    kept = dict(zip(_KEPT, curves[len(orders) :], strict=True)) if whole.recovery >= _WEAK else {}
    examples = held_out.examples(others_are_neutral=ranked.others_are_neutral) if fit else None
    rankings = {}
    for (name, order), patched in zip(orders.items(), curves, strict=False):
        measured, nmi = moved(patched), None
        if name in kept:
            measured["faithfulness"] = resampling.shares(kept[name] - emptied, clean - emptied)
        if fit and examples and np.ptp(examples.labels):
            nmi = Classes(held_out.classes).score(fit.marginal(order), examples).curves().nmi
        rankings[name] = _ranking(order, layout, measured, nmi)
    wrong = int(np.count_nonzero(clean <= 0))
    saes = [site.sae for site in layout.sites if site.sae]
    site, joint = layout.sites[-1], len(layout.sites) > 1
    return PatchResult(
        layer=site.layer,
        layer_widths={each.layer: width for each, width in layout.widths.items() if joint},
        site=site.component,
        unit=patching.unit,
        sae_revision=revision_of(saes) if saes else None,
        width=layout.width,
        pairs=len(test),
        wrong=wrong,
        whole=whole,
        rankings=rankings,
        warnings=[
            *_doubts(whole, wrong, len(test), patching.bootstrap),
            *_sae_doubts(saes, test),
            *ranked.warnings,
        ],
    )


def _ranking(
    order: list[int], layout: Layout, measured: dict[str, Shares], nmi: list[float] | None
) -> PatchedRanking:
    fields: dict[str, Any] = {
        "dimensions": order,
        "dimension_names": layout.names(order),
        "nmi": nmi,
        "smallest": {},
    }
    for score, (curve, intervals) in measured.items():
        fields |= {score: curve, f"{score}_intervals": intervals}
        if score != "flipped":
            fields["smallest"][score] = next(
                (size for size, share in enumerate(curve, 1) if share >= _ENOUGH), None
            )
    return PatchedRanking(**fields)


def _sae_doubts(saes: Sequence[Sae], test: Sequence[Trial]) -> Iterator[str]:
    yield from dict.fromkeys(f"The SAE {doubt}" for sae in saes for doubt in sae.doubts)
    size = saes[0].context_size if saes else None
    if size and (longer := sum(len(trial.prompts[0].tokens) > size for trial in test)):
        yield f"The SAE was trained on inputs of {size:,} sub-tokens, and {longer:,} test pairs are longer."


def _doubts(whole: WholeSite, wrong: int, pairs: int, resamples: int) -> Iterator[str]:
    recovers, interval = f"Patching the whole site recovers {whole.recovery:.2f}", whole.recovery_interval
    if whole.recovery < _WEAK:
        yield (
            f"{recovers}: too little for this test to mean anything. Little that the model needs passes through "
            "here at this position. Try another position, or several layers for a map."
        )
    elif interval and interval[0] <= 0:
        yield (
            f"{recovers}, with an interval from {interval[0]:.2f} to {interval[1]:.2f}: too uncertain for this test "
            "to mean anything. Give more test pairs, or pairs on which the model's preference is clearer."
        )
    if whole.recovery > _OVERSHOOT:
        yield (
            f"{recovers}, far above 1. Recovery is a share of the gap in preference that the pairs make, and that gap "
            "is small here. Check that the answers are those that the prefixes call for."
        )
    if 4 * wrong > pairs:
        yield f"The model gets {wrong:,} of {pairs:,} test pairs wrong, so there is little behaviour to explain."
    if resamples and not interval:
        yield f"There are no intervals: the test pairs have under {MIN_SENTENCES} different texts."
