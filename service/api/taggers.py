"""`/taggers`: training a tagger, and under it the jobs that use one."""

from flask_openapi3 import APIBlueprint

from service.api.jobs import job_blueprint
from service.resources import EVALUATIONS, TAGGERS, TAGGINGS

_JOB_ID = "0" * 32


def taggers_blueprint() -> APIBlueprint:
    return job_blueprint(
        TAGGERS,
        "Train a morphological tagger. Other requests name it by this job's id.",
        example={"target": "sample", "epochs": 2, "lstm_width": 32},
        rows=lambda outcome: [
            {"split": split, **scores.totals()} for split, scores in outcome.scores_by_split().items()
        ],
    )


def evaluations_blueprint() -> APIBlueprint:
    return job_blueprint(
        EVALUATIONS,
        "Score a trained tagger against a treebank.",
        example={"tagger": _JOB_ID, "treebank": "sample"},
        rows=lambda outcome: [{"split": outcome.split, **outcome.scores.totals()}],
    )


def taggings_blueprint() -> APIBlueprint:
    return job_blueprint(
        TAGGINGS,
        "Label a file with a trained tagger. The answer is the artifact tagged.conllu.",
        example={"tagger": _JOB_ID, "file": f"upload-{_JOB_ID}"},
        rows=lambda outcome: [outcome.model_dump(include={"language", "sentences", "words"})],
    )
