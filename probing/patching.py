"""Pairs → rankings from the training pairs → each patched on the test pairs. Does the model use what it encodes?"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.checks.rankings import by_mean_difference
from probing.encoders.encoder import Encoder, Site
from probing.encoders.hf.network import LanguageModel
from probing.errors import DimprobeError
from probing.interventions.pairs import Pair, Pairs, check_enough
from probing.interventions.patched import Axes, PatchedBatch, Patcher, axes_of
from probing.interventions.prompts import Case, UnusableError, case_of
from probing.interventions.reruns import Editable
from probing.io.disk import digest_of
from probing.probe.blend.blended import Blend
from probing.probe.blend.fitting import BlendModel
from probing.probe.classifier import Probe
from probing.probe.examples import Examples
from probing.probe.model import Model
from probing.probe.selection import learn
from probing.progress import Progress, in_parts, no_progress
from probing.schema.patches import (
    PatchedRanking,
    PatchOutcome,
    PatchResult,
    PatchSettings,
    Position,
    WholeSite,
)
from probing.schema.probe_options import ProbeOptions
from probing.schema.results import Software
from probing.stats import metrics
from probing.stats.bootstrap import MIN_SENTENCES
from probing.stats.metrics import Floats
from probing.stats.recovery import measure_recovery

_WEAK = 0.1
_MAPPED_PAIRS, _MAPPED_POSITIONS = 200, 14


@dataclass(frozen=True)
class Patching:
    """A request, resolved."""

    name: str
    pairs: Pairs
    encoder: Encoder
    sites: Sequence[Site]
    position: Position
    k: int
    add_space: bool = True
    probed: Mapping[int, list[int]] = field(default_factory=dict)
    """By layer, the dimensions that a stored probe selected."""
    bootstrap: int = 1000
    seed: int = 0


def patch_sites(patching: Patching, shown: PatchSettings, progress: Progress = no_progress) -> PatchOutcome:
    pairs, model = patching.pairs, patching.encoder.language_model(progress)
    skipped = pairs.skipped.copy()
    train, test = (_usable(part, model, patching, skipped) for part in (pairs.train, pairs.test))
    check_enough(train, test, skipped)
    sample = train[:: -(-len(train) // _MAPPED_PAIRS)]
    example = _example(sample, model) if len(patching.sites) > 1 else {}
    results = []
    for site, part in zip(patching.sites, in_parts(progress, "patching", len(patching.sites)), strict=True):
        editable = Editable(model, site)
        axes = axes_of(editable)
        result = _patch_site(
            patching, site, Patcher(editable, axes, train, patching.position), train, test, part
        )
        by_position = {offset: _recovery_at(offset, editable, axes, sample) for offset in example}
        results.append(
            result.model_copy(
                update={"by_position": {at: score for at, score in by_position.items() if score is not None}}
            )
        )
    return PatchOutcome(
        settings=shown,
        name=patching.name,
        data_hash=digest_of([list(map(astuple, part)) for part in (pairs.train, pairs.test)]),
        model_revision=patching.encoder.revision,
        software=Software.here(model.network.device.type),
        method=pairs.method,
        position=patching.position,
        train_pairs=len(train),
        classes=pairs.classes,
        example=example,
        results=results,
        skipped=dict(skipped),
        notes=pairs.notes,
    )


def _usable(
    pairs: Sequence[Pair], model: LanguageModel, patching: Patching, skipped: Counter[str]
) -> list[Case]:
    cases = []
    for pair in pairs:
        try:
            case = case_of(pair, model, add_space=patching.add_space)
            if not any(prompt.positions(patching.position) for prompt in case.prompts):
                raise UnusableError("no sub-token to patch at that position")
            cases.append(case)
        except UnusableError as reason:
            skipped[str(reason)] += 1
    return cases


def _patch_site(
    patching: Patching, site: Site, patcher: Patcher, train: list[Case], test: list[Case], progress: Progress
) -> PatchResult:
    orders, fit, warnings = _rank(patching, site, patcher, train, lambda: progress("patching", 0, 1))
    held_out = _Seen(patching.pairs.classes, "test", is_sparse=bool(site.sae))
    points = [None, *(order[:count] for order in orders.values() for count in range(1, len(order) + 1))]
    scores: list[Floats] = []  # (2 + points, pairs) for each batch
    groups: list[frozenset[str]] = []
    for batch in patcher.batches(test):
        rows = [batch.clean, batch.other]
        for done, dimensions in enumerate(points):
            progress("patching", len(groups) + len(batch.cases) * done // len(points), len(test))
            rows.append(batch.patched(dimensions))
        scores.append(np.stack(rows))
        held_out.add(batch)
        groups += [case.pair.group for case in batch.cases]
    clean, other, *patched = np.hstack(scores)
    measured = measure_recovery(
        clean, other, np.stack(patched), _numbered(groups), patching.bootstrap, patching.seed
    )

    name_of, examples = patching.encoder.namer(site), held_out.examples() if fit else None
    starts = accumulate(map(len, orders.values()), initial=1)
    rankings = {
        name: PatchedRanking(
            dimensions=order,
            dimension_names=list(map(name_of, order)),
            nmi=_nmi(fit.marginal(order), examples) if fit and examples else None,
            **measured.part(start, start + len(order))._asdict(),
        )
        for (name, order), start in zip(orders.items(), starts, strict=False)
    }
    whole = WholeSite(
        **{name.removesuffix("s"): each and each[0] for name, each in measured._asdict().items()}
    )
    wrong = int(np.count_nonzero((clean <= 0) | (other > 0)))
    return PatchResult(
        layer=site.layer,
        site=site.component,
        sae_revision=site.sae.revision if site.sae else None,
        width=patcher.axes.width,
        pairs=len(test),
        wrong=wrong,
        whole=whole,
        rankings=rankings,
        warnings=[*_doubts(whole, wrong, len(test), patching), *warnings],
    )


def _rank(
    patching: Patching, site: Site, patcher: Patcher, train: list[Case], still_wanted: Callable[[], None]
) -> tuple[dict[str, list[int]], Model | BlendModel | None, list[str]]:
    """The rankings; the fit of a probe to the pairs' classes, which can score any of them; and warnings."""
    classes, fit, warnings = patching.pairs.classes, None, []
    effects, movable, seen = [], [], _Seen(classes, "training", is_sparse=bool(site.sae))
    for batch in patcher.batches(train):
        still_wanted()
        effects.append(batch.effects())
        movable.append(batch.movable())
        seen.add(batch)
    # Random dimensions are drawn from these too: a feature that never fires would be no control.
    candidates = np.flatnonzero(np.any(movable, 0) | ~np.any(movable))
    orders = {"effect": candidates[np.argsort(-np.sum(effects, 0)[candidates], kind="stable")].tolist()}
    if classes:
        examples = seen.examples()
        try:
            fit, probe = learn(examples, examples.take(slice(0)), classes, ProbeOptions(k=patching.k))
            orders |= {"probe": probe.dimensions, "mean_difference": by_mean_difference([examples])}
        except DimprobeError as error:
            warnings.append(f"No probe could be fitted on the pairs. {error}")
    if site.layer in patching.probed:
        orders["probe"] = patching.probed[site.layer]
    orders["random"] = np.random.default_rng(patching.seed).permutation(candidates).tolist()
    return {name: order[: patching.k] for name, order in orders.items()}, fit, warnings


@dataclass
class _Seen:
    """The patched positions' vectors, as a probe's examples. Under interchange each pair gives one of each class."""

    classes: list[str]
    name: str
    is_sparse: bool
    _vectors: list[Any] = field(default_factory=list)
    _labels: list[int] = field(default_factory=list)
    _groups: list[frozenset[str]] = field(default_factory=list)

    def add(self, batch: PatchedBatch) -> None:
        pairs = [case.pair for case in batch.cases]
        sides = (batch.values, batch.sources) if pairs[0].other_prefix else (batch.values,)
        for is_other, rows in enumerate(sides if self.classes else ()):
            self._vectors.append(
                sparse.csr_array(batch.pooled(rows)) if self.is_sparse else batch.pooled(rows)
            )
            self._labels += [self.classes.index(str(pair.label)) ^ is_other for pair in pairs]
            self._groups += [pair.group for pair in pairs]

    def examples(self) -> Examples:
        vectors = sparse.vstack(self._vectors, "csr") if self.is_sparse else np.vstack(self._vectors)
        return Examples(
            vectors, np.arange(len(self._labels)), np.array(self._labels), self.name, _numbered(self._groups)
        )


def _numbered(groups: Sequence[frozenset[str]]) -> NDArray[np.int64]:
    numbers: dict[frozenset[str], int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups])


def _nmi(probe: Probe | Blend, test: Examples) -> list[float] | None:
    return metrics.curves(*probe.score(test), test.labels).nmi if np.ptp(test.labels) else None


def _doubts(whole: WholeSite, wrong: int, pairs: int, patching: Patching) -> Iterator[str]:
    if whole.recovery < _WEAK or (whole.recovery_interval and whole.recovery_interval[0] <= 0):
        yield (
            f"Patching the whole site recovers {whole.recovery:.2f}: too little, or too uncertain, "
            "for this test to mean "
            "anything. Little that the model needs passes through this layer at this position. Try another position, "
            "or several layers for a map."
        )
    if 4 * wrong > pairs:
        yield f"The model gets {wrong:,} of {pairs:,} test pairs wrong, so there is little behaviour to explain."
    if patching.bootstrap and not whole.recovery_interval:
        yield f"There are no intervals: the test pairs have under {MIN_SENTENCES} different texts."


def _example(cases: Sequence[Case], model: LanguageModel) -> dict[int, str]:
    """The positions to map, which are those near `last` that half the pairs have, with one pair's sub-tokens."""
    prompts = [case.prompts[0] for case in cases]
    counts = Counter(at - prompt.last for prompt in prompts for at in prompt.own)
    offsets = sorted((offset for offset, count in counts.items() if 2 * count >= len(cases)), key=abs)[
        :_MAPPED_POSITIONS
    ]
    shown = min(prompts, key=lambda prompt: len(set(offsets) ^ {at - prompt.last for at in prompt.own}))
    return {
        offset: "".join(model.tokenizer.spelling(shown.tokens[at]) for at in shown.positions(offset))
        for offset in sorted(offsets)
    }


def _recovery_at(offset: int, editable: Editable, axes: Axes, cases: Sequence[Case]) -> float | None:
    cases = [case for case in cases if case.prompts[0].positions(offset)]
    moved = gap = 0.0
    for batch in Patcher(editable, axes, cases, offset).batches(cases):
        moved += (batch.clean - batch.patched()).sum()
        gap += (batch.clean - batch.other).sum()
    return moved / gap if gap > 0 else None
