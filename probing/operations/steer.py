"""Steering a model with a stored probe."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from probing.data.inputs import Conversation, Text, messages_of
from probing.edit.basis import text_of
from probing.edit.generation import Judge
from probing.edit.steering import Aim, Steerable, Sweep, run_sweep, steering
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.models import runners_of
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError, blaming
from probing.operations.context import Context
from probing.operations.stored import (
    FittedResult,
    fitted_results,
    open_probe,
    probed_encoder,
    probed_sites,
)
from probing.outcomes.folders import read_if_there
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.steer import SteerOutcome
from probing.report.rows import read_token_scores
from probing.schema.edits import (
    BASIS_FILE,
    MAX_GENERATED_TOKENS,
    MAX_PROMPTS,
    AimSettings,
    BlockSettings,
    KeptExample,
    SteeringBasis,
    SteerSettings,
)
from probing.schema.results import listed

_FROM_TEST_SCORES = (
    f"This result has no {BASIS_FILE}, so every mean comes from half of its test texts. Probe again for "
    "those of train."
)


def steer(request: SteerSettings, context: Context) -> SteerOutcome:
    stored = open_probe(request.result, context)
    steerable, notes = _steerable(stored, request, context, request.model)
    sweep = resolve_sweep(steerable, request.with_inputs(context.locate), context, notes)
    return run_sweep(sweep, request, context.progress)


def steering_block(
    outcome: ProbeOutcome, model: object, request: BlockSettings, context: Context
) -> AbstractContextManager[None]:
    """Steers the caller's own passes of a model in memory."""
    steerable, _ = _steerable(outcome, request, context)
    return steering(steerable, request.strength, *runners_of(model))


def _steerable(
    outcome: ProbeOutcome, request: AimSettings, context: Context, substitute: str | None = None
) -> tuple[Steerable, list[str]]:
    attributes = [] if request.attribute is None else [request.attribute]
    layers = [] if request.layer is None else [request.layer]
    with blaming("attribute", ("attributes",)), blaming("layer", ("layers",)):
        chosen = fitted_results(outcome, attributes, layers, context)
    if len(chosen) > 1:
        field = "attribute" if len({each.attribute for each in chosen}) > 1 else "layer"
        raise DimprobeError(f"Choose one result with --{field}. There are: {listed(chosen)}.", field=field)
    result = chosen[0]
    encoder, notes = probed_encoder(result, context, substitute)
    causal = encoder.causal()
    sites, basis = probed_sites([result], causal), _basis_of(result)
    if any(site.sae and not site.sae.reconstructs for site in sites):
        raise DimprobeError(
            "These are a transcoder's features, which decode to another site. Probe an SAE.", field="result"
        )
    return Steerable(result, basis, Aim.of(request.toward, result, basis.counts), causal, sites), notes


def resolve_sweep(
    steerable: Steerable, request: SteerSettings, context: Context, notes: Sequence[str]
) -> Sweep:
    """The sweep that a request asks for. No weights are loaded here, so a mistake in the request shows at once."""
    encoder, result = steerable.encoder, steerable.result
    given = _texts_in(request.prompts, request.text_column, "prompts", context)
    prompts = [text for text in given if str(text).strip()]
    _check_prompts(prompts, request)
    if request.loss_text:
        held_out = _texts_in(request.loss_text, None, "loss_text", context)
    else:
        held_out = list(map(text_of, steerable.basis.held_out))

    is_chat = request.chat or any(isinstance(text, Conversation) for text in (*prompts, *held_out))
    reader = encoder.in_conversation() if is_chat else encoder
    layers = list(result.widths)
    dense_layer = layers[(len(layers) - 1) // 2] if request.dense_layer is None else request.dense_layer
    with blaming("dense_layer", ("layers",)):
        (dense_site,) = encoder.sites([dense_layer])
    judge = None
    if request.judge:
        with blaming("judge", ("model",)):
            checkpoint = Checkpoint(parse_source(request.judge), None, context.allow_pickle)
        judge = Judge(checkpoint, request.judge_label or request.toward, context.device, context.progress)
    remarks = list(notes)
    if steerable.basis.means is None:
        remarks.append(_FROM_TEST_SCORES)
    if blank := len(given) - len(prompts):
        remarks.append(f"Blank prompts left out: {blank:,}.")
    remarks += reader.doubts(
        list(map(str, prompts)), remedy="Give the prompts as messages, or probe with --special-tokens."
    )
    return Sweep(steerable, reader.tokenizer(), prompts, held_out, dense_site, judge, remarks)


def _texts_in(location: str, column: str | None, field: str, context: Context) -> list[Text]:
    with blaming(field, ("file", None)):
        return context.texts(location, "text", column, "prompt").texts()


def _check_prompts(prompts: list[Text], request: SteerSettings) -> None:
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise DimprobeError(
            f"There are {len(prompts):,} prompts. Give 1 to {MAX_PROMPTS:,}.", field="prompts"
        )
    tokens = len(prompts) * request.samples * request.max_new_tokens * (1 + 3 * len(request.sweep))
    if tokens > MAX_GENERATED_TOKENS:
        raise DimprobeError(
            f"With the controls this would generate up to {tokens:,} sub-tokens, and the limit is "
            f"{MAX_GENERATED_TOKENS:,}. Use fewer prompts, samples, strengths or new tokens.",
            field="max_new_tokens",
        )
    for number, prompt in enumerate(prompts, 1):
        if messages_of(prompt)[-1].role == "assistant":
            raise DimprobeError(
                f"Prompt {number} ends with the assistant's turn, so it leaves nothing to answer. Remove that turn.",
                field="prompts",
            )


def _basis_of(result: FittedResult) -> SteeringBasis:
    if isinstance(result.basis, SteeringBasis):
        return result.basis
    with blaming("result", (None,)):
        basis = read_if_there(SteeringBasis, result.basis / BASIS_FILE) or _from_test_scores(
            result, result.basis / "test_scores.csv"
        )
    values = range(len(result.values or result.ranges))
    shapes = {len(basis.counts), len(basis.means or values)}, {len(row) for row in basis.means or ()}
    fits = shapes[0] == {len(values)} and shapes[1] <= {len(result.dimensions)} and min(basis.counts) > 0
    if not fits or {each.value for each in basis.examples} != set(values):
        raise DimprobeError(
            f"The files in {result.basis} do not belong together. Probe again.", field="result"
        )
    return basis


def _from_test_scores(result: FittedResult, file: Path) -> SteeringBasis:
    """A steering basis from test_scores.csv, for a folder that has none. Its examples must be whole texts."""
    if result.unit != "text" or not file.is_file():
        raise DimprobeError(
            f"This result has no {BASIS_FILE}, and so none of its texts. Probe again with the same command, or "
            "with `dimprobe rerun JOB`: cached vectors make that quick."
        )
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
    return SteeringBasis(
        counts=list(map(len, by_value)),
        means=None,
        examples=[each for own in by_value for each in own[:600:2]],
        held_out=[held_out[at] for at in np.random.default_rng(0).permutation(len(held_out))],
    )
