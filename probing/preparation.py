"""The words that a request would probe: read, labelled, and without the sentences it leaves out."""

from probing.data.dataset import Corpus
from probing.data.reading import load_corpus
from probing.encoders.hf.lengths import too_long
from probing.progress import Progress, no_progress
from probing.schema.probe_request import MBERT, ProbeSettings


def prepare_corpus(
    settings: ProbeSettings, progress: Progress = no_progress, *, allow_pickle: bool = False
) -> Corpus:
    if settings.labels_from:
        # The tagger needs torch, which `inspect` otherwise does without.
        from probing.tagger.relabelling import relabel

        # Here `pos` means the predicted part of speech, which `relabel` filters by.
        corpus = load_corpus(settings.model_copy(update={"pos": []}), progress)
        corpus = relabel(corpus, settings, progress, allow_pickle=allow_pickle)
    else:
        corpus = load_corpus(settings, progress)
    if settings.long_sentences == "drop":
        limits = {settings.model: settings.revision}
        if settings.preset == "paper":
            # The paper drops what mBERT cannot take, whichever model it then probes.
            limits.setdefault(MBERT, None)
        for model, revision in limits.items():
            unwanted = too_long(corpus.sentences(), model, revision)
            corpus = corpus.without_sentences(unwanted, "in a sentence too long for the model")
    return corpus
