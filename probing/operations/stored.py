"""From a stored probe to its results, its model and its sites."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, InstanceOf

from probing.checks.presence import load_presence
from probing.data.dataset import Dataset, Task
from probing.data.eligibility import build_tasks
from probing.data.inputs import Inputs
from probing.data.reading import eligibility_of
from probing.data.values import unescaped
from probing.edit.basis import Sample
from probing.encoders.encoder import Encoder, Layout, Site, Store, Vectors
from probing.encoders.naming import parse_source
from probing.encoders.reader import Features, features_at
from probing.encoders.sae.files import read_saes, revision_of
from probing.errors import DimprobeError, blaming
from probing.io.disk import digest_of
from probing.operations.context import Context
from probing.operations.inputs import prepare_dataset, sites_of
from probing.outcomes.folders import read_if_there, read_probe
from probing.outcomes.probe import SUMMARY_FILE, ProbeOutcome
from probing.probe.estimator import AnyEstimator, estimator_around, load_estimator
from probing.probe.linear import DIRECTION_FILE, Direction
from probing.probe.saved import PROBE_FILE
from probing.progress import Progress
from probing.report.rows import read_token_scores
from probing.schema.edits import BASIS_FILE, KeptExample, SteeringBasis
from probing.schema.fields import IN_MEMORY, Input, OfOneResult, Role
from probing.schema.probe_request import MBERT, ProbeSettings
from probing.schema.results import Result, listed

_FROM_TEST_SCORES = (
    "The dataset is not at hand, so half of the test texts stand in for train. Give it as --dataset."
)

_last_vectors: dict[str, Vectors] = {}


class FittedResult(Result):
    """A result with its probe."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    probe: AnyEstimator = Field(exclude=True, repr=False)
    basis: SteeringBasis | Path = Field(exclude=True, repr=False)
    """What steering needs, or the folder from which to read it."""
    dense_direction: InstanceOf[Direction] | None = Field(None, exclude=True, repr=False)
    """The weights of the dense baseline, if it was run."""
    presence: Any = Field(None, exclude=True, repr=False)
    """For words, the probe of whether one has the attribute at all."""


def with_probes(outcome: ProbeOutcome) -> ProbeOutcome:
    """The outcome, with each result's probe taken from memory or read from its folder."""

    def fitted(result: Result) -> FittedResult:
        if isinstance(result, FittedResult):
            return result
        if finding := outcome.findings.get(result.folder):
            probe = estimator_around(finding.fit, finding.options.parameters, result.values, result.width)
            return FittedResult(
                **dict(result),
                probe=probe,
                basis=finding.basis,
                dense_direction=finding.direction,
                presence=finding.presence,
            )
        folder = outcome.files_of(result)
        probe, direction = load_estimator(folder / PROBE_FILE), Direction.load(folder / DIRECTION_FILE)
        return FittedResult(
            **dict(result),
            probe=probe,
            basis=folder,
            dense_direction=direction,
            presence=load_presence(folder),
        )

    return outcome.model_copy(update={"results": list(map(fitted, outcome.results))})


def open_probe(location: str, context: Context) -> ProbeOutcome:
    """The probe that a request's `result` names: a job, a folder, or an outcome in memory."""
    if location in context.in_memory:
        return context.in_memory[location]
    with blaming("result", (None,)):
        folder = Path(context.locate(Input("result", location, Role.RESULT))).expanduser()
        has_request = os.path.isfile(folder / SUMMARY_FILE)  # noqa: PTH113 (never raises)
        return read_probe(folder, None if has_request else context.request_of(location))


def fitted_results(
    outcome: ProbeOutcome, attributes: Sequence[str], layers: Sequence[int], context: Context
) -> list[FittedResult]:
    """The results for these attributes and layers, or all, with their probes. An SAE's name becomes its place here."""
    with blaming("result", (None,)):
        chosen = outcome.model_copy(update={"results": choose_results(outcome.results, attributes, layers)})
        results = cast(list[FittedResult], with_probes(chosen).results)
    if sae := results[0].sae:
        name = context.locate(Input("result", sae.name, Role.SAE))
        return [
            each.model_copy(update={"sae": each.sae and each.sae.model_copy(update={"name": name})})
            for each in results
        ]
    return results


def model_of(result: Result, context: Context, substitute: str | None) -> tuple[str, bool]:
    """The result's model as this machine finds it, and whether the user named another in its place."""
    if substitute := substitute or context.substitute:
        return context.locate(Input("model", substitute, Role.MODEL)), True
    # A path in a stored result passes the same guard as one in a request.
    return context.locate(Input("result", result.model, Role.MODEL)), False


def probed_encoder(
    result: Result, context: Context, substitute: str | None = None
) -> tuple[Encoder, list[str]]:
    """The model that gave a result its vectors, and notes. Only a substitute may differ from what it was then."""
    model, is_substitute = model_of(result, context, substitute)
    if model.endswith(IN_MEMORY) and model not in context.in_memory:
        raise DimprobeError(
            f"This probe was fitted on {model}. Give that model, or the folder in which it is saved, as `model`.",
            field="model",
        )
    pinned = parse_source(model).on_hub and not is_substitute
    encoder, notes = context.open(
        model,
        result.model_revision if pinned else None,
        pooling=result.pooling or "mean",
        start_token=result.start_token,
        precision=result.precision,
        text_format=result.text_format,
    ).as_recorded(result, strict=not is_substitute)
    if not encoder.reads_text:
        if not is_substitute:
            raise DimprobeError(
                "This probe was fitted on precomputed vectors. Compute those of the new text in the same way, and "
                "give their file as `model`.",
                field="model",
            )
    elif encoder.revision != result.model_revision:
        now, then = encoder.revision[:12], result.model_revision[:12]
        change = f"{encoder.name} has revision {now}, and the probe was fitted on {then}."
        if not is_substitute:
            raise DimprobeError(f"{change} Restore the model as it was, or probe it again.", field="model")
        notes.append(f"{change} Unless the weights are the same, the predictions mean nothing.")
    return encoder, notes


def choose_results(
    results: Sequence[Result], attributes: Sequence[str], layers: Sequence[int]
) -> list[Result]:
    named = {name.casefold() for name in attributes}
    chosen = [
        result
        for result in results
        if (not named or result.attribute.casefold() in named)
        and (not layers or result.widths.keys() & layers)
    ]
    lacks_attribute = named - {each.attribute.casefold() for each in chosen}
    if not chosen or lacks_attribute or set(layers) - {layer for each in chosen for layer in each.widths}:
        raise DimprobeError(
            f"Not all of that was probed. There are results for: {listed(results)}.",
            field="attributes" if named else "layers",
        )
    return chosen


def probed_sites(results: Sequence[Result], encoder: Encoder) -> list[Site]:
    layers = sorted({layer for result in results for layer in result.widths})
    site = results[0].site
    used = results[0].sae
    if not encoder.reads_text:
        return encoder.sites(layers)
    saes = read_saes(used.name, layers, joint=len(layers) > 1, site=site) if used else []
    if used and revision_of(saes) != used.revision:
        raise DimprobeError(
            f"{used.name} has changed since the probe was fitted. Restore it, or probe it again.", field="sae"
        )
    return sites_of(encoder, layers, site, saes)


def dimensions_in(layout: Layout, result: Result, model: str) -> NDArray[np.int64]:
    """A result's dimensions, renumbered for a layout that includes its sites."""
    sites = [site for site in layout.sites if site.layer in result.widths]
    if [layout.widths[site] for site in sites] != list(result.widths.values()):
        raise DimprobeError(
            f"{model} has {sum(map(layout.widths.__getitem__, sites))} dimensions, and the probe was fitted on "
            f"{result.width}. Give the model that was probed.",
            field="model",
        )
    return layout.starts[sites[0]] + np.array(result.dimensions)


def selected_features(
    results: Sequence[Result], encoder: Encoder, spans: Inputs, progress: Progress
) -> Features:
    """The results' selected dimensions, computed for new text.

    The last vectors are kept in memory, since `transfer` and `predict` are often asked about the same texts.
    """

    def encode(sites: Sequence[Site]) -> Vectors:
        key = digest_of([encoder.identity(), repr(sites), spans.digest])
        if (vectors := _last_vectors.get(key)) is None:
            vectors = encoder.encode(spans, sites, Store(), progress)
            _last_vectors.clear()
            if encoder.is_known() and all(site.columns for site in sites):
                _last_vectors[key] = vectors
        return vectors

    features, _ = features_at(
        encoder,
        probed_sites(results, encoder),
        encode,
        lambda layout: np.concatenate([dimensions_in(layout, result, encoder.name) for result in results]),
        progress,
    )
    return features


def probed_task(
    result: Result, asked: ProbeSettings, encoder: Encoder, location: str | None, context: Context
) -> tuple[Dataset, Task]:
    """The dataset that gave a result, read again from `location` or from where it was; and the result's examples."""
    location = location or asked.dataset
    if location.endswith(IN_MEMORY) and location not in context.in_memory:
        raise DimprobeError(
            f"The result does not say where {result.dataset} is. Give it as --dataset.", field="dataset"
        )
    unused = {"model": MBERT, "sae": None, "card_corpus": None}
    request = asked.model_copy(update={"dataset": location, **unused}).with_inputs(context.locate)
    dataset = prepare_dataset(request, context, encoder)
    if dataset.digest != result.data_hash:
        raise DimprobeError(
            f"{dataset.name} has changed since it was probed. Give the original as --dataset.",
            field="dataset",
        )
    wanted = replace(
        eligibility_of(request),
        attributes=[result.attribute],
        values=result.values,
        missing_attributes="fail",
    )
    (task,) = build_tasks(dataset, wanted)
    if len(task.values) != len(result.strata):
        raise DimprobeError(
            f"{dataset.name} does not give the values that were probed. Probe it again.", field="dataset"
        )
    return dataset, task


def stored_basis(result: FittedResult) -> SteeringBasis | None:
    if isinstance(result.basis, SteeringBasis):
        return result.basis
    with blaming("result", (None,)):
        basis = read_if_there(SteeringBasis, result.basis / BASIS_FILE)
    if basis and not (
        len(basis.counts) == len(result.strata)
        and min(basis.counts) > 0
        and list(map(len, basis.means)) == [len(result.dimensions)] * len(basis.counts)
        and {each.value for each in basis.examples} in (set(), set(range(len(basis.counts))))
    ):
        raise DimprobeError(
            f"The files in {result.basis} do not belong together. Probe again.", field="result"
        )
    return basis


def sample_of_probe(
    result: FittedResult, asked: ProbeSettings, encoder: Encoder, location: str | None, context: Context
) -> tuple[Sample, list[str]]:
    """Examples of each value, from the dataset or else from what the result's folder holds of it; and notes."""
    if not location and (basis := stored_basis(result)) and basis.examples:
        return Sample.of_kept(basis.examples, basis.held_out), []
    try:
        dataset, task = probed_task(result, asked, encoder, location, context)
        return Sample.of_task(dataset.spans.as_texts(), task), []
    except DimprobeError as error:
        # A conversation is in that file only as a transcript.
        is_whole = (
            result.unit == "text"
            and result.values
            and (result.text_format.template is None or result.text_format.chat)
        )
        if location or not (
            is_whole and isinstance(result.basis, Path) and (result.basis / "test_scores.csv").is_file()
        ):
            raise DimprobeError(f"This needs the dataset that was probed. {error}", field="dataset") from None
        return _from_test_scores(result, result.basis / "test_scores.csv"), [_FROM_TEST_SCORES]


def _from_test_scores(result: FittedResult, file: Path) -> Sample:
    rows = read_token_scores(file.read_bytes().decode(errors="replace")).tokens
    by_value: list[list[KeptExample]] = [[] for _ in result.values]
    for row in np.random.default_rng(0).permutation(len(rows)):
        *_, text, value = map(unescaped, rows[row])
        if value in result.values:
            number = result.values.index(value)
            by_value[number].append(KeptExample(text=text, place=(0, len(text)), value=number))
    held_out = [each for own in by_value for each in own[1::2]]
    shuffled = [held_out[at] for at in np.random.default_rng(0).permutation(len(held_out))]
    return Sample.of_kept([each for own in by_value for each in own[::2]], shuffled)


def one_result(outcome: ProbeOutcome, request: OfOneResult, context: Context) -> FittedResult:
    attributes = [] if request.attribute is None else [request.attribute]
    layers = [] if request.layer is None else [request.layer]
    with blaming("attribute", ("attributes",)), blaming("layer", ("layers",)):
        chosen = fitted_results(outcome, attributes, layers, context)
    if len(chosen) > 1:
        field = "attribute" if len({each.attribute for each in chosen}) > 1 else "layer"
        raise DimprobeError(f"Choose one result with --{field}. There are: {listed(chosen)}.", field=field)
    return chosen[0]


def stored_sites(
    component: str, layers: list[int], sae: str | None, encoder: Callable[[], Encoder]
) -> list[Site]:
    """The sites that an outcome records. Only an SAE's need the model."""
    if not sae:
        return [Site(layer, component) for layer in layers]
    return sites_of(
        encoder(), layers, component, read_saes(sae, layers, joint=len(layers) > 1, site=component)
    )
