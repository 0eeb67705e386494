"""A dry run: what a study would compute and fetch. It reads no dataset and contacts no server."""

from probing.data.sources import pending_download
from probing.encoders.hf import checkpoint
from probing.encoders.naming import fasttext_file, fasttext_url, parse_source
from probing.io.downloads import without_password
from probing.schema.fields import Record
from probing.studies.request import StudySettings
from probing.studies.summary import Omission, skipped_datasets


class PlannedProbe(Record):
    dataset: str
    dataset_name: str
    series: str
    model: str
    layers: list[int] | str
    attributes: list[str]
    """Empty for every eligible one."""
    seed: int = 0


class StudyPlan(Record):
    probes: list[PlannedProbe]
    embeddings: int
    """Passes of a model over a dataset, if none is cached. Probes that differ in estimator or seed share one."""
    downloads: list[str]
    """What this machine does not have yet."""
    skipped: list[Omission]


def plan_study(settings: StudySettings) -> StudyPlan:
    settings = settings.located()
    members = settings.named_members()
    requests = [member.settings for member in members]
    wanted = [pending_download(request.dataset) for request in requests]
    wanted += [_model_download(*model) for model in dict.fromkeys((r.model, r.revision) for r in requests)]
    return StudyPlan(
        probes=[
            PlannedProbe(
                dataset_name=member.dataset_name,
                series=member.series,
                **member.settings.model_dump(include={"dataset", "model", "layers", "attributes", "seed"}),
            )
            for member in members
        ],
        embeddings=len({(r.dataset, r.model, r.revision, r.pooling, r.site, r.sae) for r in requests}),
        downloads=list(dict.fromkeys(filter(None, wanted))),
        skipped=skipped_datasets(settings),
    )


def _model_download(model: str, revision: str | None) -> str | None:
    """The address from which this model has still to be fetched."""
    source = parse_source(model)
    if source.path is not None:
        return None
    if source.kind == "fasttext":
        return None if fasttext_file(source.name).exists() else without_password(fasttext_url(source.name))
    return None if checkpoint.is_downloaded(model, revision) else checkpoint.address(model)
