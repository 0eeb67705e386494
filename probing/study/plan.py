"""A dry run: what a study would compute and fetch. It reads no treebank and contacts no server."""

from probing.data import sources as treebanks
from probing.encoders import naming as models
from probing.schema.fields import Record
from probing.study.study_request import StudySettings
from probing.study.summary import Omission, skipped_treebanks


class PlannedProbe(Record):
    treebank_name: str
    series: str
    treebank: str
    model: str
    layers: list[int] | str
    attributes: list[str]
    """Empty for every eligible one."""


class StudyPlan(Record):
    probes: list[PlannedProbe]
    embeddings: int
    """Passes of a model over a treebank, if none is cached. Probes that differ in estimator share one."""
    downloads: list[str]
    """What this machine does not have yet."""
    skipped: list[Omission]


def plan_study(settings: StudySettings) -> StudyPlan:
    settings = settings.located()
    members = settings.named_members()
    requests = [member.settings for member in members]
    wanted = [treebanks.pending_download(request) for request in requests]
    wanted += [
        models.pending_download(*model) for model in dict.fromkeys((r.model, r.revision) for r in requests)
    ]
    return StudyPlan(
        probes=[
            PlannedProbe(
                treebank_name=member.treebank_name,
                series=member.series,
                **member.settings.model_dump(include={"treebank", "model", "layers", "attributes"}),
            )
            for member in members
        ],
        embeddings=len({(r.treebank, r.model, r.revision, r.pooling) for r in requests}),
        downloads=list(dict.fromkeys(filter(None, wanted))),
        skipped=skipped_treebanks(settings),
    )
