"""Patching a model on minimal pairs."""

from dataclasses import replace
from pathlib import Path, PurePath

from probing.data.inputs import Spans
from probing.devices import precision_notes
from probing.edit.pairs import Columns, pairs_in
from probing.edit.patching import Patching, patch_sites
from probing.encoders.encoder import Encoder, Site
from probing.encoders.sae.files import read_saes, revision_of, start_token_for
from probing.errors import DimprobeError, blaming
from probing.operations.context import Context
from probing.operations.inputs import sites_of
from probing.outcomes.folders import read_probe
from probing.outcomes.patch import PatchOutcome
from probing.schema.edits import PatchSettings
from probing.schema.results import Result, listed
from probing.wording import in_ranges


def patch(request: PatchSettings, context: Context) -> PatchOutcome:
    patching = resolve_patching(request.with_inputs(context.locate), context)
    name = context.upload_name(request.pairs) or patching.name
    return patch_sites(replace(patching, name=name), request, context.progress)


def resolve_patching(request: PatchSettings, context: Context) -> Patching:
    stored = _stored_results(request) if request.from_result else []
    joint, layers = request.joint or any(each.layer_widths for each in stored), request.layers
    if layers == "last" and (stored or joint):
        layers = sorted({layer for each in stored for layer in each.widths}) or "all"
    component = (
        "attention" if request.unit == "head" else request.site or (stored[0].site if stored else None)
    )
    saes = read_saes(request.sae, layers, joint=joint, site=request.site) if request.sae else []
    if sae := next((each for each in saes if not each.reconstructs), None):
        raise DimprobeError(
            f"{sae.name} is a transcoder, whose features decode to another site. Use an SAE.", field="sae"
        )
    encoder = context.open(
        request.model,
        request.revision,
        start_token=start_token_for(saes[0] if saes else None, request.start_token),
        precision=request.precision,
        text_format=request.text_format(),
    )
    objective = encoder.objective()
    roles = ("prefix", "other_prefix", "answer", "other_answer", "label")
    named = {role: heading for role in roles if (heading := getattr(request, f"{role}_column"))}
    columns = Columns(named, request.answer_ids)
    with blaming("pairs", ("dataset", None)):
        tables = context.tables(request.pairs) or columns.read_tables(request.pairs, request.test_file)
    pairs = pairs_in(tables, columns, request.seed, masked=objective == "masked")
    if request.position == "differing" and pairs.method == "ablation" and not pairs.are_sentences:
        raise DimprobeError(
            "These pairs have one prefix, so no sub-tokens differ. Use last or all.", field="position"
        )
    pairs = replace(pairs, notes=[*pairs.notes, *precision_notes(request.precision, request.device)])
    if request.chat and (pairs.are_sentences or objective == "masked"):
        raise DimprobeError("A chat needs a causal model, and pairs with a prefix to answer.", field="chat")
    encoder = encoder.reading(Spans.of_whole_texts([pair.prefix for pair in pairs.train]))
    if component == "mlp" and not saes:
        component = encoder.neuron_site() or component
    sites = sites_of(encoder, layers, component, saes)
    searches = [sites] if joint else [[site] for site in sites]
    return Patching(
        name=PurePath(request.pairs).name,
        pairs=pairs,
        encoder=encoder,
        searches=searches,
        position=request.position or ("all" if pairs.are_sentences or joint else "last"),
        k=request.k,
        unit=request.unit,
        add_space=request.add_space,
        probed={each[-1].layer: _dimensions_at(each, stored, encoder) for each in searches if stored},
        bootstrap=request.bootstrap,
        seed=request.seed,
        device=request.device,
    )


def _stored_results(request: PatchSettings) -> list[Result]:
    with blaming("from", (None,)):
        results = read_probe(Path(str(request.from_result)).expanduser()).results
    wanted = (request.attribute or "").casefold()
    chosen = [each for each in results if wanted in ("", each.attribute.casefold())]
    if len({each.attribute for each in chosen}) != 1:
        raise DimprobeError(
            f"Name one attribute. There are results for: {listed(results)}.", field="attribute"
        )
    return chosen


def _dimensions_at(sites: list[Site], results: list[Result], encoder: Encoder) -> list[int]:
    """The stored results' dimensions at these sites. They must come from the same model and place."""
    site, layers = sites[-1], [each.layer for each in sites]
    saes = [each.sae for each in sites if each.sae]
    for result in results:
        same_sae = (result.sae and result.sae.revision) == (revision_of(saes) if saes else None)
        if (list(result.widths), result.site, result.model_revision) == (
            layers,
            site.component,
            encoder.revision,
        ) and same_sae:
            return result.dimensions
    first = results[0]
    raise DimprobeError(
        f"That result is of {first.model} at revision {first.model_revision[:12]}: "
        f"{'; '.join(each.place for each in results)}. "
        f"This is {encoder.name} at {encoder.revision[:12]}: layer {in_ranges(layers)}, "
        f"{'an SAE' if site.sae else site.component}. Patch the "
        "model, site, layer and SAE that were probed.",
        field="from",
    )
