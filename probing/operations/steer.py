"""Steering a model with a stored probe."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from probing.data.inputs import Conversation, Spans, Text, as_conversation
from probing.edit.basis import Sample
from probing.edit.directions import Aim
from probing.edit.edits import Edit
from probing.edit.generation import Judge
from probing.edit.steering import Steerable, Sweep, run_sweep, steering
from probing.encoders.encoder import NO_VECTOR, Site
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.transformer import Transformer
from probing.encoders.naming import parse_source
from probing.encoders.sae.files import read_saes
from probing.errors import DimprobeError, blaming
from probing.operations.context import Context
from probing.operations.inputs import sites_of
from probing.operations.stored import (
    FittedResult,
    dimensions_in,
    fitted_results,
    open_probe,
    probed_encoder,
    probed_sites,
    probed_task,
    selected_features,
)
from probing.outcomes.folders import read_if_there
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.steer import SteerOutcome
from probing.progress import Progress
from probing.report.rows import read_token_scores
from probing.schema.edits import (
    BASIS_FILE,
    COSTS,
    MAX_GENERATED_TOKENS,
    MAX_PROMPTS,
    AimSettings,
    BlockSettings,
    KeptExample,
    SteeringBasis,
    SteerSettings,
)
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result, listed

_FROM_TEST_SCORES = (
    "The dataset is not at hand, so the directions come from half of the test texts. Give it as --dataset."
)


def steer(request: SteerSettings, context: Context) -> SteerOutcome:
    stored = open_probe(request.result, context)
    result = _one_result(stored, request, context)
    encoder, notes = probed_encoder(result, context, request.model)
    sample, doubts = _sample_of(result, stored.settings, encoder.causal(), request.dataset, context)
    steerable = _steerable(result, encoder.causal(), request, lambda: sample, context)
    sweep = _sweep(steerable, sample, request.with_inputs(context.locate), context, [*notes, *doubts])
    return run_sweep(sweep, request, context.progress)


def steering_block(
    outcome: ProbeOutcome, model: object, request: BlockSettings, context: Context
) -> AbstractContextManager[None]:
    """Steers the caller's own passes of a model in memory, by the probe's dimensions."""
    result = _one_result(outcome, request, context)
    encoder = probed_encoder(result, context)[0].causal()
    steerable = _steerable(
        result,
        encoder,
        request,
        lambda: _sample_of(result, outcome.settings, encoder, None, context)[0],
        context,
    )
    return steering(
        model, steerable.layout.widths, result.model, replace(steerable.selected, strength=request.strength)
    )


def effect_block(
    outcome: SteerOutcome, model: object, strength: float | None
) -> AbstractContextManager[None]:
    """The same, by the dimensions that a steering job found to have most effect."""
    if not (effect := outcome.effect):
        raise DimprobeError("This outcome is from before steering by effect. Steer again.")
    layers = list(effect.layer_widths)
    saes = read_saes(effect.sae, layers, joint=len(layers) > 1, site=effect.site) if effect.sae else []
    sites = (
        sites_of(Context().open(outcome.model), layers, effect.site, saes)
        if saes
        else [Site(layer, effect.site) for layer in layers]
    )
    how: Literal["set", "add"] = "set" if outcome.settings.erase else "add"
    edit = Edit(
        how,
        effect.dimensions,
        torch.tensor(effect.values),
        outcome.best().strength if strength is None else strength,
    )
    return steering(model, {site: effect.layer_widths[site.layer] for site in sites}, outcome.model, edit)


def _one_result(outcome: ProbeOutcome, request: AimSettings, context: Context) -> FittedResult:
    attributes = [] if request.attribute is None else [request.attribute]
    layers = [] if request.layer is None else [request.layer]
    with blaming("attribute", ("attributes",)), blaming("layer", ("layers",)):
        chosen = fitted_results(outcome, attributes, layers, context)
    if len(chosen) > 1:
        field = "attribute" if len({each.attribute for each in chosen}) > 1 else "layer"
        raise DimprobeError(f"Choose one result with --{field}. There are: {listed(chosen)}.", field=field)
    return chosen[0]


def _steerable(
    result: FittedResult,
    encoder: Transformer,
    request: AimSettings,
    sample: Callable[[], Sample],
    context: Context,
) -> Steerable:
    sites = probed_sites([result], encoder)
    if any(site.sae and not site.sae.reconstructs for site in sites):
        raise DimprobeError(
            "These are a transcoder's features, which decode to another site. Probe an SAE.", field="result"
        )
    basis = _stored_basis(result) or _measured_basis(result, encoder, sample(), context.progress)
    return Steerable(result, basis, Aim.of(request.toward, result, basis.counts), encoder, sites)


def _stored_basis(result: FittedResult) -> SteeringBasis | None:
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


def _measured_basis(
    result: Result, encoder: Transformer, sample: Sample, progress: Progress
) -> SteeringBasis:
    """For a result that was stored without one."""
    features, labels = selected_features([result], encoder, sample.spans, progress), sample.examples.labels
    rows = features.vectors.row_of_span[sample.examples.spans]
    points = features.read(rows[rows != NO_VECTOR], dimensions_in(features.layout, result, encoder.name))
    means = [
        points[labels[rows != NO_VECTOR] == value].mean(0).tolist() for value in range(len(result.strata))
    ]
    return SteeringBasis(counts=np.bincount(labels).tolist(), means=means)


def _sample_of(
    result: FittedResult, asked: ProbeSettings, encoder: Transformer, location: str | None, context: Context
) -> tuple[Sample, list[str]]:
    """Examples of each value, from the dataset or else from what the result's folder holds of it; and notes."""
    if not location and (basis := _stored_basis(result)) and basis.examples:
        return Sample.of_kept(basis.examples, basis.held_out), []
    try:
        dataset, task = probed_task(result, asked, encoder, location, context)
        return Sample.of_task(dataset.spans, task), []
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
            raise DimprobeError(
                f"Steering needs the dataset that was probed. {error}", field="dataset"
            ) from None
        return _from_test_scores(result, result.basis / "test_scores.csv"), [_FROM_TEST_SCORES]


def _sweep(
    steerable: Steerable, sample: Sample, request: SteerSettings, context: Context, notes: Sequence[str]
) -> Sweep:
    """The sweep that a request asks for. No weights are loaded here, so a mistake in the request shows at once."""
    encoder = steerable.encoder
    given = _texts_in(request.prompts, request.text_column, "prompts", context)
    prompts = [text for text in given if str(text).strip()]
    _check_prompts(prompts, request)
    held_out = (
        _texts_in(request.loss_text, None, "loss_text", context) if request.loss_text else sample.held_out
    )

    is_chat = (
        request.chat
        or request.instruction
        or any(isinstance(text, Conversation) for text in (*prompts, *held_out))
    )
    reader = encoder.in_conversation() if is_chat else encoder
    if encoder.are_templated(Spans.of_whole_texts(prompts)) and not request.instruction:
        reader = encoder.as_templated()
    with blaming("dense_layer", ("layers",)):
        residuals = encoder.sites(
            encoder.layers[1:] if request.dense_layer is None else [request.dense_layer]
        )
    judge = None
    if request.judge:
        with blaming("judge", ("model",)):
            checkpoint = Checkpoint(parse_source(request.judge), None, context.allow_pickle)
        judge = Judge(checkpoint, request.judge_label or request.toward, context.device, context.progress)
    remarks = list(notes)
    if blank := len(given) - len(prompts):
        remarks.append(f"Blank prompts left out: {blank:,}.")
    remarks += reader.doubts(
        list(map(str, prompts)), remedy="Give the prompts as messages, or probe with --special-tokens."
    )
    return Sweep(
        steerable,
        sample,
        reader.tokenizer(),
        prompts,
        held_out,
        residuals if "dense" in request.controls else [],
        judge,
        remarks,
    )


def _texts_in(location: str, column: str | None, field: str, context: Context) -> list[Text]:
    with blaming(field, ("file", None)):
        return context.texts(location, "text", column, "prompt").texts()


def _check_prompts(prompts: list[Text], request: SteerSettings) -> None:
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise DimprobeError(
            f"There are {len(prompts):,} prompts. Give 1 to {MAX_PROMPTS:,}.", field="prompts"
        )
    tokens = (
        len(prompts)
        * request.samples
        * request.max_new_tokens
        * (1 + (1 + len(request.controls)) * len(request.sweep or COSTS))
    )
    if tokens > MAX_GENERATED_TOKENS:
        raise DimprobeError(
            f"With the controls this would generate up to {tokens:,} sub-tokens, and the limit is "
            f"{MAX_GENERATED_TOKENS:,}. Use fewer prompts, samples, strengths or new tokens.",
            field="max_new_tokens",
        )
    for number, prompt in enumerate(prompts, 1):
        if as_conversation(prompt).messages[-1].role == "assistant":
            raise DimprobeError(
                f"Prompt {number} ends with the assistant's turn, so it leaves nothing to answer. Remove that turn.",
                field="prompts",
            )


def _from_test_scores(result: FittedResult, file: Path) -> Sample:
    rows = read_token_scores(file.read_bytes().decode(errors="replace")).tokens
    # The file has an apostrophe before whatever a spreadsheet would take for a formula.
    numbers = {spelling: at for at, value in enumerate(result.values) for spelling in (f"'{value}", value)}
    by_value: list[list[KeptExample]] = [[] for _ in result.values]
    for row in np.random.default_rng(0).permutation(len(rows)):
        *_, text, value = rows[row]
        if value in numbers:
            by_value[numbers[value]].append(
                KeptExample(text=text, place=(0, len(text)), value=numbers[value])
            )
    held_out = [each for own in by_value for each in own[1::2]]
    shuffled = [held_out[at] for at in np.random.default_rng(0).permutation(len(held_out))]
    return Sample.of_kept([each for own in by_value for each in own[::2]], shuffled)
