"""The edge: a probe's request becomes an experiment, and nothing below takes the request."""

from dataclasses import asdict, fields
from typing import TYPE_CHECKING

from probing.checks.suite import Checks
from probing.data.eligibility import build_tasks
from probing.data.tables.formats import Tables
from probing.devices import resolve_device
from probing.encoders.hf.transformer import Transformer
from probing.encoders.sae.sae_formats import read_sae
from probing.errors import DimprobeError
from probing.pipeline import Experiment
from probing.preparation import Loader, prepare_dataset
from probing.probe.estimator import DimensionProbe
from probing.requested_data import eligibility_of
from probing.schema.probe_request import ProbeSettings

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
    if sae and sae.start_token is not None:
        if sae.start_token and not request.start_token:
            raise DimprobeError(
                f"{sae.name} was trained with a start token. Leave that on.", field="start_token"
            )
        recipe["start_token"] = sae.start_token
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
