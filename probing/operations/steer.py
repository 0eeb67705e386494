"""Steering a model with a stored probe."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from probing.data.inputs import Conversation, Spans, Text, as_conversation
from probing.edit.basis import Sample
from probing.edit.directions import Aim
from probing.edit.edits import Edit
from probing.edit.judge import Judge
from probing.edit.steering import Steerable, Sweep, run_sweep, steering
from probing.encoders.encoder import NO_VECTOR
from probing.encoders.hf.transformer import Transformer
from probing.errors import DimprobeError, blaming
from probing.operations.context import Context
from probing.operations.stored import (
    FittedResult,
    dimensions_in,
    one_result,
    open_probe,
    probed_encoder,
    probed_sites,
    sample_of_probe,
    selected_features,
    stored_basis,
    stored_sites,
)
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.steer import SteerOutcome
from probing.progress import Progress
from probing.schema.edits import (
    COSTS,
    MAX_GENERATED_TOKENS,
    MAX_PROMPTS,
    AimSettings,
    BlockSettings,
    SteeringBasis,
    SteerSettings,
)
from probing.schema.results import Result


def steer(request: SteerSettings, context: Context) -> SteerOutcome:
    stored = open_probe(request.result, context)
    result = one_result(stored, request, context)
    encoder, notes = probed_encoder(result, context, request.model)
    sample, doubts = sample_of_probe(result, stored.settings, encoder.causal(), request.dataset, context)
    steerable = _steerable(result, encoder.causal(), request, lambda: sample, context)
    sweep = _sweep(steerable, sample, request.with_inputs(context.locate), context, [*notes, *doubts])
    return run_sweep(sweep, request, context.progress)


def steering_block(
    outcome: ProbeOutcome, model: object, request: BlockSettings, context: Context
) -> AbstractContextManager[None]:
    """Steers the caller's own passes of a model in memory, by the probe's dimensions."""
    result = one_result(outcome, request, context)
    encoder = probed_encoder(result, context)[0].causal()
    steerable = _steerable(
        result,
        encoder,
        request,
        lambda: sample_of_probe(result, outcome.settings, encoder, None, context)[0],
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
    sites = stored_sites(
        effect.site, list(effect.layer_widths), effect.sae, lambda: Context().open(outcome.model)
    )
    how: Literal["set", "add"] = "set" if outcome.settings.erase else "add"
    edit = Edit(
        how,
        effect.dimensions,
        torch.tensor(effect.values),
        outcome.best().strength if strength is None else strength,
    )
    return steering(model, {site: effect.layer_widths[site.layer] for site in sites}, outcome.model, edit)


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
    basis = stored_basis(result) or _measured_basis(result, encoder, sample(), context.progress)
    return Steerable(result, basis, Aim.of(request.toward, result, basis.counts), encoder, sites)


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
        label = request.judge_label or request.toward
        judge = Judge(request.judge, label, context.device, context.allow_pickle, context.progress)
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
