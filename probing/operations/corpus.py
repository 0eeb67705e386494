"""The dataset that a request names. It needs no model, so the API can read one too."""

from dataclasses import fields

from probing.data.dataset import Dataset
from probing.data.eligibility import Eligibility
from probing.data.folders import Files
from probing.data.labels.labelling import Labeller
from probing.data.languages import language_code
from probing.data.reading import read_dataset, split_tables
from probing.data.sources import paths_of
from probing.data.splitting import Splitter
from probing.data.tables.formats import Tables
from probing.data.tables.roles import Choices
from probing.progress import Progress, no_progress
from probing.schema.probe_request import CorpusSettings


def labeller_of(request: CorpusSettings, files: Files) -> Labeller:
    language = language_code(request.language, paths_of(files))
    return Labeller(request.label_schema, language, request.attributes, request.pos)


def eligibility_of(request: CorpusSettings) -> Eligibility:
    return Eligibility(**request.model_dump(include={each.name for each in fields(Eligibility)}))


def dataset_of(
    request: CorpusSettings, files: Files, tables: Tables | None = None, progress: Progress = no_progress
) -> Dataset:
    """From its files, or from `tables` in memory, which the request only names."""
    labeller, splitter = labeller_of(request, files), Splitter(request.split_by, request.seed)
    choices = Choices(**{each.name: getattr(request, each.name) for each in fields(Choices)})
    if tables:
        return split_tables(request.dataset, tables, labeller, splitter, choices)
    return read_dataset(request.dataset, files, labeller, splitter, progress, choices)
