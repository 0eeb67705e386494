"""In which order to patch: by the estimated effect, by what a probe of the pairs' classes selects, or at random."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.data.tally import numbered
from probing.edit.patched import PatchedBatch
from probing.encoders.addresses import Layout
from probing.encoders.hf.runner import Runner
from probing.errors import DimprobeError
from probing.probe.classes.target import Classes, ClassFit
from probing.probe.examples import Examples
from probing.probe.mean_gaps import by_mean_difference
from probing.schema.probe_options import ProbeOptions
from probing.stats.bootstrap import Floats


@dataclass(frozen=True)
class Units:
    """What is ranked and patched whole: dimensions, or attention heads."""

    layout: Layout
    """It counts and names the units."""
    owners: NDArray[np.int64]  # (dimensions,) the unit of each

    @classmethod
    def dimensions_of(cls, layout: Layout) -> "Units":
        return cls(layout, np.arange(layout.width))

    @classmethod
    def heads_of(cls, layout: Layout, runner: Runner) -> "Units":
        counts = {site: width // runner.head_width(site) for site, width in layout.widths.items()}
        widths = [layout.widths[site] // count for site, count in counts.items() for _ in range(count)]
        heads = Layout(counts, lambda site: f"L{site.layer}.head{{}}".format)
        return cls(heads, np.repeat(np.arange(heads.width), widths))

    def dimensions(self, units: Sequence[int]) -> list[int]:
        return np.flatnonzero(np.isin(self.owners, units)).tolist()

    def holding(self, dimensions: Sequence[int]) -> list[int]:
        """In the order in which their first dimensions come."""
        return list(dict.fromkeys(self.owners[list(dimensions)].tolist()))

    def totals(self, by_dimension: Floats) -> Floats:
        return np.bincount(self.owners, by_dimension).astype(np.float64)


@dataclass
class Seen:
    """The patched positions' vectors, as a probe's examples. Under interchange each prefix of a pair gives one."""

    classes: list[str]
    name: str
    is_sparse: bool
    kept: NDArray[np.bool_] | bool = True
    """The dimensions that will be read. Sparse vectors store no others."""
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
        """A neutral prefix has no class, unless all the first prefixes have the same."""
        vectors = sparse.vstack(self._vectors, "csr") if self.is_sparse else np.vstack(self._vectors)
        labels, is_other, groups = zip(*self._rows, strict=True)
        examples = Examples(vectors, np.arange(len(labels)), np.array(labels), self.name, numbered(groups))
        first = examples.take(~np.array(is_other))
        return first if others_are_neutral and np.ptp(first.labels) else examples


@dataclass(frozen=True)
class Ranked:
    orders: dict[str, list[int]]
    """Of units, by the ranking's name."""
    others_are_neutral: bool
    """Whether the other prefixes fail to turn the model's preference around."""
    fit: "ClassFit | None"
    """To the pairs' classes. It can score any dimensions."""
    warnings: list[str]


def rank(
    batches: Iterable[PatchedBatch],
    units: Units,
    seen: Seen,
    probed: list[int] | None,
    options: ProbeOptions,
    seed: int,
) -> Ranked:
    """`probed` are a stored probe's dimensions, which stand in for those of the probe fitted here."""
    effects, changed, clean, other = np.zeros(len(units.owners)), np.zeros(len(units.owners)), 0.0, 0.0
    for batch in batches:
        effects += batch.effects()
        changed += batch.movable()
        clean, other = clean + batch.clean.sum(), other + batch.other.sum()
        seen.add(batch)
    neutral = bool(batch.trials[0].pair.other_prefix and other > -clean / 4)
    # Random units are drawn from these too: a feature that never fires would be no control.
    candidates = np.flatnonzero(units.totals(changed) + (not changed.any()))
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
