"""What a request could probe, without computing a vector."""

from probing.corpus.eligibility import inspect_corpus
from probing.corpus.inspection import Inspection
from probing.preparation import prepare_corpus
from probing.progress import Progress, no_progress
from probing.settings import ProbeSettings


def inspect_treebank(settings: ProbeSettings, progress: Progress = no_progress) -> Inspection:
    return inspect_corpus(prepare_corpus(settings, progress), settings)
