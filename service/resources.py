"""The kinds of job that the API offers. Its routes and the client are both built from this table."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from pydantic import BaseModel

from probing.schema.fields import Settings
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome
from probing.schema.tagger_jobs import (
    EvaluationOutcome,
    EvaluationSettings,
    TaggerOutcome,
    TaggerSettings,
    TaggingOutcome,
    TaggingSettings,
)
from probing.study.study_request import StudySettings
from probing.study.summary import StudyOutcome

Outcome = TypeVar("Outcome", bound=BaseModel)
Richer = TypeVar("Richer", bound=BaseModel)


@dataclass(frozen=True)
class Resource(Generic[Outcome]):
    kind: str
    """Its name in the job table."""
    route: str
    settings: type[Settings]
    outcome: type[Outcome]

    def read_as(self, outcome: type[Richer]) -> "Resource[Richer]":
        return Resource(self.kind, self.route, self.settings, outcome)


PROBES = Resource("probe", "/probes", ProbeSettings, ProbeOutcome)
STUDIES = Resource("study", "/studies", StudySettings, StudyOutcome)
TAGGERS = Resource("tagger", "/taggers", TaggerSettings, TaggerOutcome)
EVALUATIONS = Resource("evaluation", "/taggers/evaluations", EvaluationSettings, EvaluationOutcome)
TAGGINGS = Resource("tagging", "/taggers/taggings", TaggingSettings, TaggingOutcome)

RESOURCES: dict[str, Resource] = {
    resource.kind: resource for resource in (PROBES, STUDIES, TAGGERS, EVALUATIONS, TAGGINGS)
}
