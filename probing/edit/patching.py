"""Activation patching: rank dimensions on the training pairs, then patch each ranking on the test pairs."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.card_maker import cards_on
from probing.data.inputs import Spans
from probing.data.values import numbered
from probing.edit.edits import Units
from probing.edit.pairs import Pairs, check_enough
from probing.edit.prompts import Prompter, Trial
from probing.edit.reruns import Editable, PatchedBatch, Patcher
from probing.encoders.encoder import Encoder, Layout, Site
from probing.encoders.hf.subtokens import SpanTokenizer
from probing.encoders.sae.files import Sae, revision_of
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.outcomes.patch import PatchOutcome
from probing.probe.classes.target import Classes, ClassFit
from probing.probe.examples import Examples
from probing.probe.prefilter import by_mean_difference
from probing.progress import Progress, in_parts, no_progress
from probing.schema.cards import MOST_CARDS
from probing.schema.edits import (
    MOST_PLACED,
    PatchedRanking,
    PatchResult,
    PatchSettings,
    PatchUnit,
    Position,
    WholeSite,
)
from probing.schema.probe_request import ProbeOptions
from probing.schema.results import Software
from probing.stats.intervals import MIN_SENTENCES, Floats, Resampling, Shares


@dataclass
class PairVectors:
    """The patched positions' vectors, as a probe's examples. Under interchange each prefix of a pair gives one."""

    classes: list[str]
    name: str
    is_sparse: bool
    kept: NDArray[np.bool_] | bool = True
    """A mask of the dimensions that will be read. Sparse vectors store no others."""
    _vectors: list[Any] = field(default_factory=list)
    _rows: list[tuple[int, bool, frozenset[str]]] = field(default_factory=list)

    def add(self, batch: PatchedBatch) -> None:
        if not self.classes:
            return
        pairs = [trial.pair for trial in batch.trials]
        sides = (batch.values, batch.sources) if pairs[0].other_prefix else (batch.values,)
        for is_other, vectors in enumerate(map(batch.pooled, sides)):
            self._vectors.append(sparse.csr_array(vectors * self.kept) if self.is_sparse else vectors)
            self._rows += [
                (self.classes.index(str(pair.label)) ^ is_other, bool(is_other), pair.group) for pair in pairs
            ]

    def examples(self, *, others_are_neutral: bool) -> Examples:
        """The examples so far. Neutral other prefixes have no class and are left out, unless only one class would
        remain.
        """
        vectors = sparse.vstack(self._vectors, "csr") if self.is_sparse else np.vstack(self._vectors)
        labels, is_other, groups = zip(*self._rows, strict=True)
        examples = Examples(vectors, np.arange(len(labels)), np.array(labels), self.name, numbered(groups))
        first = examples.take(~np.array(is_other))
        return first if others_are_neutral and np.ptp(first.labels) else examples


@dataclass(frozen=True)
class Ranked:
    orders: dict[str, list[int]]
    """The units in order, for each ranking."""
    others_are_neutral: bool
    """Whether the other prefixes fail to turn the model's preference around."""
    fit: "ClassFit | None"
    """A probe's fit to the pairs' classes, which can score any dimensions."""
    warnings: list[str]


def rank(
    batches: Iterable[tuple[PatchedBatch, Floats]],
    units: Units,
    seen: PairVectors,
    probed: list[int] | None,
    options: ProbeOptions,
    seed: int,
) -> Ranked:
    """Rank the units by estimated effect, by a probe, by mean difference and at random.

    Each batch comes with its effects. `probed` are a stored probe's dimensions, which replace those fitted here.
    """
    effects, changed, clean, other = np.zeros(len(units.owners)), np.zeros(len(units.owners)), 0.0, 0.0
    for batch, own_effects in batches:
        effects += own_effects
        changed += batch.movable()
        clean, other = clean + batch.clean.sum(), other + batch.other.sum()
        seen.add(batch)
    neutral = bool(batch.trials[0].pair.other_prefix and other > -clean / 4)
    # Only units that a patch would change are ranked. A feature that never fires would be no control.
    candidates = np.flatnonzero(units.totals(changed)) if changed.any() else np.arange(units.layout.width)
    orders = {"effect": candidates[np.argsort(-units.totals(effects)[candidates], kind="stable")].tolist()}
    fit, warnings = None, []
    if seen.classes:
        examples = seen.examples(others_are_neutral=neutral)
        try:
            fit, probe = Classes(seen.classes).learn(examples, examples.take(slice(0)), options)
            orders["probe"] = units.holding(probe.dimensions)
            orders["mean_difference"] = units.holding(by_mean_difference([examples]))
        except DimprobeError as error:
            warnings.append(f"No probe could be fitted on the pairs. {error}")
    if probed:
        orders["probe"] = units.holding(probed)
    orders["random"] = np.random.default_rng(seed).permutation(candidates).tolist()
    return Ranked({name: order[: options.k] for name, order in orders.items()}, neutral, fit, warnings)


_MOST_POSITIONS = 14


def example_of(trials: Sequence[Trial], tokenizer: SpanTokenizer) -> dict[int, str]:
    """One pair's sub-token at each offset from `last`, for the offsets nearest to it that half the pairs have."""
    prompts = [trial.prompts[0] for trial in trials]
    counts = Counter(at - prompt.last for prompt in prompts for at in prompt.own)
    common = [offset for offset, count in counts.items() if 2 * count >= len(trials)]
    offsets = sorted(common, key=abs)[:_MOST_POSITIONS]
    shown = min(prompts, key=lambda prompt: len(set(offsets) ^ {at - prompt.last for at in prompt.own}))
    return {
        offset: "".join(tokenizer.spelling(shown.tokens[at]) for at in shown.positions(offset))
        for offset in sorted(offsets)
    }


def whole_by_position(
    offsets: Collection[int], editable: Editable, trials: Sequence[Trial]
) -> dict[int, float]:
    """For each offset, the recovery when the whole site is patched at that one sub-token."""
    recoveries = {}
    for offset in offsets:
        having = [trial for trial in trials if trial.prompts[0].positions(offset)]
        moved = gap = 0.0
        for batch, patched in Patcher(editable, having, offset).map(
            lambda each: (each, each.patched()), having
        ):
            moved += (batch.clean - patched).sum()
            gap += (batch.clean - batch.other).sum()
        if gap > 0:
            recoveries[offset] = moved / gap
    return recoveries


def circuit_by_position(
    circuit: list[int], units: Units, patcher: Patcher, trials: Sequence[Trial]
) -> list[dict[int, float]]:
    """For each unit, the recovery that patching it alone at one position would give, to first order."""
    dimensions, gap = units.dimensions(circuit), 0.0
    membership = units.owners[dimensions][:, None] == np.array(circuit)
    effects: list[Counter[int]] = [Counter() for _ in circuit]
    for batch, estimates in patcher.map(lambda each: (each, each.effects_by_spot(dimensions)), trials):
        gap += (batch.clean - batch.other).sum()
        by_spot, offsets = estimates @ membership, np.array(batch.offsets)
        for offset in set(batch.offsets):
            for own, effect in zip(effects, by_spot[offsets == offset].sum(0), strict=True):
                own[offset] += effect
    return [{offset: own[offset] / gap for offset in sorted(own)} for own in effects] if gap > 0 else []


# A whole site's recovery is doubted below _WEAK and above _OVERSHOOT. A circuit is complete at _ENOUGH.
_WEAK, _OVERSHOOT, _ENOUGH = 0.1, 2.0, 0.8
_MAPPED_PAIRS, _JOINT_PAIRS = 200, 500
# Faithfulness takes a pass through every layer, so it is measured only for the effect ranking and its control.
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
            patcher.map(partial(_with_effects, part), train),
            units,
            PairVectors(pairs.classes, "training", is_sparse=bool(sites[0].sae)),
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
                placed["cards"] = cards_on(
                    addresses, patching.encoder, _texts(sample), no_progress, model.runner
                )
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


def _with_effects(progress: Progress, batch: PatchedBatch) -> tuple[PatchedBatch, Floats]:
    progress("patching", 0, 1)  # This lets the job be cancelled.
    return batch, batch.effects()


def _tested(
    patching: Patching, ranked: Ranked, units: Units, patcher: Patcher, test: list[Trial], progress: Progress
) -> PatchResult:
    orders, layout = ranked.orders, units.layout
    used = np.isin(units.owners, [unit for order in orders.values() for unit in order])
    fit = ranked.fit if patching.unit == "dimension" else None
    held_out = PairVectors(patching.pairs.classes if fit else [], "test", is_sparse=True, kept=used)
    ways = [(PatchedBatch.patched, name) for name in orders] + [(PatchedBatch.kept, name) for name in _KEPT]
    points = [
        (way, units.dimensions(orders[name][:size]))
        for way, name in ways
        for size in range(1, len(orders[name]) + 1)
    ]
    scores: list[Floats] = []  # (3 + points, pairs) for each batch
    groups: list[frozenset[str]] = []

    def tested(batch: PatchedBatch) -> tuple[PatchedBatch, Floats]:
        rows = [batch.clean, batch.other, batch.patched()]
        for done, (way, dimensions) in enumerate(points):
            progress("patching", len(groups) + len(batch.trials) * done // len(points), len(test))
            rows.append(way(batch, dimensions))
        return batch, np.stack(rows)

    for batch, rows in patcher.map(tested, test):
        scores.append(rows)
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
