"""The edge: a request becomes an experiment, and nothing below takes the request."""

from dataclasses import asdict, fields
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from probing.checks.suite import Checks
from probing.data.eligibility import build_tasks
from probing.data.tables.formats import Tables
from probing.devices import resolve_device
from probing.encoders.encoder import Encoder, Site
from probing.encoders.hf.transformer import Transformer
from probing.encoders.sae.sae_formats import Sae, read_sae
from probing.errors import DimprobeError, blaming
from probing.interventions.pairs import pairs_in, read_tables
from probing.patching import Patching
from probing.pipeline import Experiment
from probing.preparation import Loader, prepare_dataset
from probing.probe.estimator import DimensionProbe
from probing.report.stored import read_results
from probing.requested_data import eligibility_of
from probing.schema.patches import PatchSettings
from probing.schema.probe_request import ProbeSettings, SiteSettings
from probing.schema.results import Result, listed

if TYPE_CHECKING:
    from probing.encoders.hf.borrowed import BorrowedModel


_RECIPE = {"pooling", "precision", "start_token", "weights_type", "vectors_type"}


def resolve(
    request: ProbeSettings,
    loader: Loader,
    in_memory: "BorrowedModel | None" = None,
    tables: Tables | None = None,
) -> Experiment:
    """Whatever can be refused without embedding is refused here, so that a slip costs seconds and not minutes."""
    sae = read_sae(request.sae, request.layers) if request.sae else None
    recipe = request.model_dump(include=_RECIPE)
    if lacks_tf32 := request.precision == "tf32" and resolve_device(request.device).type != "cuda":
        recipe["precision"] = "float32"
    recipe["start_token"] = _start_token(request, sae)
    encoder = loader.open(in_memory or request.model, request.revision, **recipe)
    if request.intervene:
        encoder.language_model()
    dataset, wanted = prepare_dataset(request, loader, encoder, tables), eligibility_of(request)
    if not isinstance(encoder, Transformer):
        if ignored := request.model_dump(include=_RECIPE, exclude_defaults=True):
            dataset = dataset.noting(f"These options do not apply to {request.model}: {', '.join(ignored)}.")
    elif lacks_tf32:
        dataset = dataset.noting("A CPU has no tf32, so the model ran in float32.")
    return Experiment(
        dataset=dataset,
        wanted=wanted,
        encoder=encoder,
        model=request.model,
        sites=encoder.sites(request.layers, request.site, sae) if build_tasks(dataset, wanted) else [],
        probe=DimensionProbe(**asdict(request.probe_options())),
        checks=Checks(**{each.name: getattr(request, each.name) for each in fields(Checks)}),
        plot_pairs=request.plot_pairs,
        train_share=request.train_share,
        origin=request.model_dump(include={"seed", "split_by"}),
    )


def resolve_patching(
    request: PatchSettings,
    loader: Loader,
    in_memory: "BorrowedModel | None" = None,
    tables: Tables | None = None,
) -> Patching:
    sae = read_sae(request.sae, request.layers) if request.sae else None
    if sae and not sae.reconstructs:
        raise DimprobeError(
            f"{sae.name} is a transcoder, whose features decode to another site. Use an SAE.", field="sae"
        )
    encoder = loader.open(
        in_memory or request.model,
        request.revision,
        start_token=_start_token(request, sae),
        weights_type=request.weights_type,
    )
    if not (objective := encoder.objective()):
        raise DimprobeError(
            f"Patching needs a masked or causal language model from Hugging Face, with its head, and {encoder.name} is "
            "neither. Use a model such as GPT-2 or mBERT.",
            field="model",
        )
    with blaming("pairs", ("treebank", None)):
        tables = tables or read_tables(request.pairs, request.test_file, request.label_column)
    pairs = pairs_in(tables, request.label_column, request.seed, masked=objective == "masked")
    if request.position == "differing" and pairs.method == "ablation" and not pairs.are_sentences:
        raise DimprobeError(
            "These pairs have one prefix, so no sub-tokens differ. Use last or all.", field="position"
        )
    stored = _stored_results(request) if request.from_result else []
    layers = (
        sorted({each.layer for each in stored}) if stored and request.layers == "last" else request.layers
    )
    sites = encoder.sites(layers, request.site or (stored[0].site if stored else None), sae)
    return Patching(
        name=PurePath(request.pairs).name,
        pairs=pairs,
        encoder=encoder,
        sites=sites,
        position=request.position or ("all" if pairs.are_sentences else "last"),
        k=request.k,
        add_space=request.add_space,
        probed={site.layer: _dimensions_at(site, stored, encoder) for site in sites if stored},
        bootstrap=request.bootstrap,
        seed=request.seed,
        device=request.device,
    )


def _start_token(request: SiteSettings, sae: Sae | None) -> bool:
    if sae and sae.start_token and not request.start_token:
        raise DimprobeError(f"{sae.name} was trained with a start token. Leave that on.", field="start_token")
    return request.start_token if not sae or sae.start_token is None else sae.start_token


def _stored_results(request: PatchSettings) -> list[Result]:
    with blaming("from", (None,)):
        results = list(read_results(Path(str(request.from_result)).expanduser()).values())
    wanted = (request.attribute or "").casefold()
    chosen = [each for each in results if wanted in ("", each.attribute.casefold())]
    if len({each.attribute for each in chosen}) != 1:
        raise DimprobeError(
            f"Name one attribute. There are results for: {listed(results)}.", field="attribute"
        )
    return chosen


def _dimensions_at(site: Site, results: list[Result], encoder: Encoder) -> list[int]:
    """A dimension's number means something only in the same model, at the same place."""
    for result in results:
        same_sae = (result.sae and result.sae.revision) == (site.sae and site.sae.revision)
        if (result.layer, result.site, result.model_revision) == (
            site.layer,
            site.component,
            encoder.revision,
        ) and same_sae:
            return result.dimensions
    first = results[0]
    raise DimprobeError(
        f"That result is of {first.model} at revision {first.model_revision[:12]}: "
        f"{'; '.join(each.place for each in results)}. "
        f"This is {encoder.name} at {encoder.revision[:12]}: layer {site.layer}, "
        f"{'an SAE' if site.sae else site.component}. Patch the "
        "model, site, layer and SAE that were probed.",
        field="from",
    )
