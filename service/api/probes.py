"""`/probes` and `/studies`."""

from flask_openapi3 import APIBlueprint

from probing.report.rows import tidy_rows
from service.api.jobs import job_blueprint
from service.resources import PROBES, STUDIES


def probes_blueprint() -> APIBlueprint:
    return job_blueprint(
        PROBES,
        "Which dimensions of one model encode the attributes of one treebank.",
        example={"treebank": "sample", "attributes": ["Tense"], "k": 10},
        rows=lambda outcome: tidy_rows(outcome.results),
    )


def studies_blueprint() -> APIBlueprint:
    return job_blueprint(
        STUDIES,
        "A probe of every treebank with every model, and their comparison.",
        example={"treebanks": ["sample"], "estimators": ["pooled", "map"], "k": 10},
        rows=lambda outcome: tidy_rows(outcome.results),
    )
