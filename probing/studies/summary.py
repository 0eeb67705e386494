"""What a study reports: its probes' results, with their means and overlaps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations, product
from statistics import fmean, median_low
from typing import TYPE_CHECKING, Any

from pydantic.json_schema import SkipJsonSchema

from probing.schema.curves import Difference
from probing.schema.fields import OptionalScore, Record, absent
from probing.schema.results import Result
from probing.stats.aggregates import (
    PERCENTAGES,
    Estimate,
    averaged,
    group_by,
    mean_at,
    mean_curve,
    mean_of,
    milestones,
    steps_to_reach,
)
from probing.stats.overlap import Overlap, corrected, over_seeds, overlap
from probing.studies.request import Member, StudySettings

if TYPE_CHECKING:
    from probing.outcomes.probe import ProbeOutcome


class StudyResult(Result):
    """A member's result, and its place in the study."""

    member: int
    """Which of the study's probes found it, counted from 0. `folder` is among that probe's artifacts."""
    dataset_name: str
    """What the study calls the dataset."""
    series: str
    """The model's name in the study, with the estimator where several are compared."""
    training_step: int | None = None
    lineage: str | None = None
    """With `training_step`: the series' name without it."""

    @property
    def line(self) -> str:
        """The series, taking all steps of training as one."""
        return self.lineage or self.series

    @property
    def space(self) -> tuple[str, int, str]:
        """The vector space. Dimensions can be compared only within one: Turkish fastText's dimension 7 is not
        Latin's.
        """
        return self.series, self.layer, self.model_revision


def at_chosen_layers(results: Sequence[StudyResult]) -> list[StudyResult]:
    """For each model, dataset and attribute, the results at the layer that is best on dev.

    Seeds choose together only if they have one test split, or one seed's dev would hold another's test.
    A model over training keeps the layer that is best at its last step.
    """
    chosen = []
    groups = group_by(results, lambda each: (each.line, each.dataset_name, each.attribute, each.test_hash))
    for group in groups.values():
        layer = _best_layer(at_last_step(group))
        chosen += [result for result in group if result.layer == layer]
    return chosen


def _best_layer(results: list[StudyResult]) -> int:
    """The layer with the best dev score, or the deepest if some have none."""
    scored = [(each.layer, each.on_dev) for each in results if each.on_dev is not None]
    if len(scored) < len(results):
        return max(each.layer for each in results)
    layers = group_by(scored, lambda pair: pair[0])
    return max(layers, key=lambda layer: fmean(score for _, score in layers[layer]))


def common_layer(chosen: Iterable[StudyResult]) -> int:
    """The one layer at which to compare several results."""
    return median_low(result.layer for result in chosen)


def at_last_step(results: Sequence[StudyResult]) -> list[StudyResult]:
    last = {
        line: max(each.training_step or 0 for each in group)
        for line, group in group_by(results, lambda each: each.line).items()
    }
    return [each for each in results if (each.training_step or 0) == last[each.line]]


def paired_with_last_step(results: Sequence[StudyResult]) -> list[tuple[StudyResult, StudyResult]]:
    """Each result over training, paired with the same probe of the model at its last step."""

    def probe(each: StudyResult) -> tuple[object, ...]:
        return each.line, each.dataset_name, each.attribute, each.layer, each.seed, each.width

    last = {probe(each): each for each in at_last_step(results)}
    return [(each, last[probe(each)]) for each in results if each.lineage and probe(each) in last]


class SeriesMeans(Record):
    """One series at one layer, averaged over datasets and attributes. Classes and numbers are averaged apart."""

    series: str
    layer: int
    results: int
    zero_lbnmi: int | SkipJsonSchema[None] = absent()
    """Results whose LBNMI never rose above 0."""
    lbnmi: dict[int, float] = absent(dict)
    """By number of dimensions, as are the other scores."""
    nmi: dict[int, float] = absent(dict)
    lba: dict[int, float] = absent(dict)
    auroc: dict[int, float] = absent(dict)
    r2: dict[int, float] = absent(dict)
    spearman: dict[int, float] = absent(dict)
    majority_accuracy: OptionalScore = absent()
    dimensions_to_reach: dict[str, int | None]
    """How many dimensions take the mean LBNMI, or R², to "50", "90" and "95" per cent of its final value."""
    model_labelled: bool
    same_values: bool | None = None
    """False where it averages results for one attribute that have different values."""


class OverlapFamily(Record):
    """Every pair of datasets for one model, layer and attribute."""

    series: str
    layer: int
    attribute: str
    pairs: list[Overlap]


class Transfer(Record):
    """Test NMI, or for numbers R², on the target, with as many dimensions as were selected."""

    series: str
    layer: int
    attribute: str
    seed: int
    source: str
    target: str
    values: list[str]
    """The target's."""
    same_values: bool
    unchanged: Estimate | None
    """The source's probe as it is. None unless the two have the same values."""
    refitted: Estimate
    """A probe fitted to the target on the source's dimensions."""
    own: Estimate
    """On the target's own dimensions."""
    random: Estimate
    """On as many random dimensions: the mean of three draws."""
    further: dict[str, dict[str, Estimate]] = {}
    """The same four by other scores, as in `further["auroc"]["unchanged"]`."""

    def scored(self, way: str, score: str | None = None) -> Estimate | None:
        """By the leading score, unless a further one is named."""
        return self.further.get(score, {}).get(way) if score else getattr(self, way)


def mean_transfer(transfers: Iterable[Transfer], way: str, score: str | None = None) -> Estimate | None:
    """Over pairs, then over seeds. A pair that was not scored in that way is left out."""
    seeds = defaultdict(list)
    for transfer in transfers:
        if found := transfer.scored(way, score):
            seeds[transfer.seed].append(found)
    return mean_of(map(averaged, seeds.values())) if seeds else None


class Omission(Record):
    """Something asked for that has no result."""

    dataset: str

    series: str | None = None
    """None where the whole dataset is concerned."""
    reason: str


class Contest(Record):
    """A paired test of one series against the study's first, each at its chosen layer, on the same test examples."""

    dataset: str
    attribute: str
    series: str
    rival: str
    """The first series. `difference` is the other's score minus its."""
    score: str
    """The label of the score that is compared."""
    difference: Difference
    is_clear: bool
    """Whether it is beyond chance, by Holm's method over all of the study's contests."""


class StudySummary(Record):
    means: list[SeriesMeans]
    overlaps: list[OverlapFamily]
    skipped: list[Omission]
    failed: list[Omission]
    transfers: list[Transfer] = []
    contests: list[Contest] = []

    def overlaps_of(self, series: str, attribute: str) -> list[OverlapFamily]:
        """One for each layer."""
        return [each for each in self.overlaps if (each.series, each.attribute) == (series, attribute)]


def skipped_datasets(located: StudySettings) -> list[Omission]:
    return [Omission(dataset=entry.short_name, reason=entry.skip) for entry in located.datasets if entry.skip]


def combine_runs(
    settings: StudySettings, runs: "Sequence[ProbeOutcome | str]"
) -> tuple[list[StudyResult], StudySummary]:
    """The study's results and its summary. `runs` has each member's outcome, or why it failed."""
    settings = settings.located()
    results, failed = [], []
    skipped = skipped_datasets(settings)
    for index, (member, run) in enumerate(zip(settings.named_members(), runs, strict=True)):
        seed = f"With seed {member.settings.seed}: " if len(settings.seeds) > 1 else ""
        if isinstance(run, str):
            failed.append(Omission(dataset=member.dataset_name, series=member.series, reason=seed + run))
            continue
        place = {"member": index, "dataset_name": member.dataset_name, "series": member.series}
        place |= member.settings.model_dump(include={"seed", "split_by"})
        if (step := member.model.step) is not None:
            place |= {"training_step": step, "lineage": member.series.replace(f", step {step}", "")}
        results += [StudyResult(**dict(result) | place) for result in run.results]
        # Seeds that keep a dataset's own splits all skip the same.
        seed = "" if settings.split_by == "treebank" else seed
        omitted = (Omission(dataset=member.dataset_name, reason=seed + why) for why in _absences(member, run))
        skipped += [each for each in omitted if each not in skipped]
    summary = StudySummary(means=_means(results), overlaps=_overlaps(results), skipped=skipped, failed=failed)
    return results, summary


def same_values(results: Iterable[Result]) -> bool:
    """Whether each attribute has one set of values throughout."""
    tasks = {(result.attribute, *result.values) for result in results}
    return len(tasks) == len({attribute for attribute, *_ in tasks})


def _absences(member: Member, run: "ProbeOutcome") -> list[str]:
    """Why the member has no result for an attribute that was asked for, or none at all."""
    found = {result.attribute.casefold() for result in run.results}
    need = f"two values with {member.settings.min_types} distinct forms in each split"
    if run.unit != "word":
        need = f"two values with enough distinct {run.unit}s in each split"
    reasons = [
        run.skipped_attributes.get(name, f"{name} does not have {need}.")
        for name in member.settings.attributes
        if name.casefold() not in found
    ]
    return reasons if found or reasons else [f"No attribute has {need}."]


def _means(results: list[StudyResult]) -> list[SeriesMeans]:
    steps = milestones(results)
    means = []
    for series, layers in group_by(results, lambda result: result.series).items():
        for (layer, _), group in sorted(group_by(layers, lambda each: (each.layer, each.label_type)).items()):
            names = SeriesMeans.model_fields.keys() & set.intersection(
                *({*each.curves.named()} for each in group)
            )
            scores: dict[str, Any] = {
                name: {step: mean_at(group, name, step) for step in steps} for name in names
            }
            if "lbnmi" in names:
                scores["zero_lbnmi"] = sum(result.curves.lbnmi[-1] == 0 for result in group)
                scores["majority_accuracy"] = sum(result.majority_accuracy or 0 for result in group) / len(
                    group
                )
            curve = mean_curve(group, (group[0].curves.lead.best or group[0].curves.lead).name)
            means.append(
                SeriesMeans(
                    series=series,
                    layer=layer,
                    results=len(group),
                    dimensions_to_reach={str(share): steps_to_reach(curve, share) for share in PERCENTAGES},
                    model_labelled=any(result.model_labelled for result in group),
                    same_values=same_values(group),
                    **scores,
                )
            )
    return means


def _overlaps(results: list[StudyResult]) -> list[OverlapFamily]:
    """Tests of overlap between datasets. A seed is compared with the same seed, and one Holm correction covers all."""
    tests: dict[tuple[tuple[str, int, str], str, str, str], list[Overlap]] = defaultdict(list)
    order = list(dict.fromkeys(result.dataset_name for result in results))
    for (space, _), group in group_by(results, lambda each: (each.space, each.seed)).items():
        datasets = group_by(group, lambda each: each.dataset_name)
        for first, second in combinations(sorted(datasets, key=order.index), 2):
            for one, other in product(datasets[first], datasets[second]):
                if one.attribute == other.attribute:
                    across = _across(one, datasets[second]) + _across(other, datasets[first])
                    tests[space, one.attribute, first, second].append(
                        overlap(first, second, one, other, across)
                    )
    families = defaultdict(list)
    for key, pair in zip(tests, corrected(list(map(over_seeds, tests.values()))), strict=True):
        families[key[:2]].append(pair)
    return [
        OverlapFamily(series=series, layer=layer, attribute=attribute, pairs=pairs)
        for ((series, layer, _), attribute), pairs in families.items()
    ]


def _across(result: Result, others: list[StudyResult]) -> list[int]:
    chosen = set(result.dimensions)
    return [
        len(chosen.intersection(each.dimensions)) for each in others if each.attribute != result.attribute
    ]
