"""What a study's datasets share: the values to probe, and dimensions chosen on one and scored on another."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import Dataset
from probing.data.eligibility import Eligibility, chosen_attributes
from probing.data.values import Tallies
from probing.errors import DimprobeError
from probing.probe.examples import Splits
from probing.schema.probe_request import ProbeOptions
from probing.stats.aggregates import Estimate, averaged, estimate, group_by
from probing.studies.summary import StudyResult, Transfer


@dataclass(frozen=True)
class Offer:
    """What one dataset, split with one seed, could be probed for."""

    dataset: str
    values: Mapping[str, list[str]]
    """By eligible attribute. Numbers have none to share."""
    unknown: Mapping[tuple[str, str], str]
    """The refusal of each named attribute or value that it does not have at all, by field and name."""

    @classmethod
    def of(cls, name: str, dataset: Dataset, wanted: Eligibility) -> Self:
        tallies, unknown = Tallies(dataset, wanted.values), {}
        attributes = chosen_attributes(dataset, tallies, wanted)
        alone = {("attributes", each): Eligibility([each]) for each in wanted.attributes}
        alone |= {("values", each): Eligibility(attributes, values=[each]) for each in wanted.values}
        for named, strict in alone.items():
            try:
                chosen_attributes(dataset, tallies, strict)
            except DimprobeError as error:
                unknown[named] = str(error)
        kept = {
            each: tallies.of(each).kept(wanted.minimum(dataset))
            for each in attributes
            if each not in dataset.numeric
        }
        return cls(name, {each: values for each, values in kept.items() if values}, unknown)


def check_names(offers: list[Offer]) -> None:
    """Refuse an attribute or a value that no dataset has, which must be a typing error."""
    for (field, name), refusal in offers[0].unknown.items():
        if all((field, name) in offer.unknown for offer in offers):
            raise DimprobeError(refusal, field=field)


def shared_values(offers: Iterable[Offer], dataset: str) -> dict[str, list[str]]:
    """For each attribute, the values that all the offers have.

    If under two, those that all of `dataset`'s seeds have.
    """
    pairs = ((attribute, offer) for offer in offers for attribute in offer.values)
    shared = {}
    for attribute, having in group_by(pairs, lambda pair: pair[0]).items():
        everywhere = [set(offer.values[attribute]) for _, offer in having]
        own = [set(offer.values[attribute]) for _, offer in having if offer.dataset == dataset]
        for sets in (everywhere, own):
            if sets and len(common := set.intersection(*sets)) > 1:
                shared[attribute] = sorted(common)
                break
    return shared


_RANDOM_DRAWS = 3


def transfers(
    sources: Iterable[tuple[StudyResult, Any]],
    target: StudyResult,
    splits: Splits,
    test_groups: NDArray[np.int64],
    options: ProbeOptions,
    resamples: int,
) -> Iterator[Transfer]:
    """Each source's dimensions, scored on the target. `splits` and `options` are those of the target's own result."""
    (model, own_probe), seed = splits.target.learn(splits.train, splits.dev, options), target.seed or 0
    lead, *further = names = [score.name for score in target.curves.against_chance]

    def scored(*probes: Any) -> dict[str, Estimate]:
        found = [splits.target.score(probe, splits.test) for probe in probes]
        curves = [(scores.curves(), scores.intervals(test_groups, resamples, seed)) for scores in found]
        return {name: averaged(estimate(*each, name) for each in curves) for name in names}

    generator, varying = np.random.default_rng(seed), splits.train.varying
    draws = [splits.train.in_random_order(generator)[: len(target.dimensions)] for _ in range(_RANDOM_DRAWS)]
    # The target's own curves may be from folds, and transfer is scored on its test split.
    for_any_source = {"own": scored(own_probe), "random": scored(*map(model.marginal, draws))}
    by_chance = {score.name: Estimate(mean=score.chance or 0) for score in target.curves.against_chance}
    for source, probe in sources:
        same_values = source.values == target.values
        usable = [dimension for dimension in source.dimensions if dimension in varying]
        ways = {"unchanged": scored(probe)} if same_values else {}
        ways |= {"refitted": scored(model.marginal(usable)) if usable else by_chance, **for_any_source}
        yield Transfer(
            **target.model_dump(include={"series", "layer", "attribute", "values"}),
            seed=seed,
            source=source.dataset_name,
            target=target.dataset_name,
            same_values=same_values,
            **{"unchanged": None} | {way: scores[lead] for way, scores in ways.items()},
            further={name: {way: scores[name] for way, scores in ways.items()} for name in further},
        )
