"""From a request to what is read: its dataset, its encoder and its sites."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from probing.data.dataset import Dataset
from probing.data.inputs import Inputs
from probing.data.inspection import Inspection, inspect_dataset
from probing.data.reading import dataset_of, eligibility_of, labeller_of
from probing.devices import precision_notes, resolve_device
from probing.encoders.encoder import Encoder, Site
from probing.encoders.sae.files import Sae, read_saes, start_token_for
from probing.encoders.sae.libraries import DictionaryLearning, GemmaScope, at_any_layer
from probing.errors import DimprobeError, blaming
from probing.operations.context import Context
from probing.schema.fields import parse_settings
from probing.schema.probe_request import MBERT, Layers, ProbeSettings, TextFormat

_RECIPE = {"pooling", "precision", "start_token", "vectors_type"}


def open_model(
    request: ProbeSettings, context: Context
) -> tuple[Encoder, Callable[[], list[Site]], list[str]]:
    """The encoder; a function that gives its sites, which may have to read its files; and notes."""
    saes = (
        read_saes(request.sae, request.layers, joint=request.joint, site=request.site) if request.sae else []
    )
    recipe, site, notes = request.model_dump(include=_RECIPE), request.site, []
    if request.device == "cuda":
        resolve_device(request.device)  # Refuses a GPU that is not there.
    recipe["start_token"] = start_token_for(saes[0] if saes else None, request.start_token)
    encoder = context.open(request.model, request.revision, text_format=request.text_format(), **recipe)
    if not encoder.has_subtokens:
        ignored = request.model_dump(include=_RECIPE | {*TextFormat.model_fields}, exclude_defaults=True)
        notes = [f"These options do not apply to {request.model}: {', '.join(ignored)}."] if ignored else []
    else:
        notes += precision_notes(request.precision, request.device)
    if site == "mlp" and not saes:
        site = encoder.neuron_site() or (None if request.joint else site)
        if not site:
            notes.append(
                f"{request.model} has no MLP neurons that dimprobe knows of, so its layers' vectors were searched."
            )
    return encoder, partial(sites_of, encoder, request.layers, site, saes), notes


def prepare_dataset(request: ProbeSettings, context: Context, encoder: Encoder | None = None) -> Dataset:
    """The spans that a request would probe: read, labelled, split, and without the texts that it leaves out."""
    files, tables = context.data_of(request)
    progress = context.progress
    # With a tagger `pos` means the predicted part of speech, which `relabel` filters by.
    as_read = request.model_copy(update={"pos": []}) if request.labels_from else request
    dataset = dataset_of(as_read, files, tables, progress, lambda: not encoder or encoder.medium() == "text")
    if request.labels_from and dataset.unit != "word":
        raise DimprobeError(
            f"labels_from is for words, and {dataset.name} labels {dataset.unit}s. Leave it out.",
            field="labels_from",
        )
    if request.labels_from:
        from probing.tagger.tagging import TaggerLabels  # noqa: PLC0415 (torch)

        tagger = TaggerLabels(Path(request.labels_from), request.min_confidence, context.device, context.open)
        dataset = tagger.relabel(dataset, files, labeller_of(request, files), progress)
        if encoder:
            dataset = replace(dataset, warnings=(*dataset.warnings, *tagger.circularity_warnings(encoder)))
    encoder = encoder and encoder.reading(dataset.spans)
    if request.long_sentences == "drop" and dataset.spans.medium == "text":
        too_long = (encoder or context.open(request.model, request.revision)).too_long(dataset.spans)
        if request.drop_as_mbert and request.model != MBERT:
            too_long += context.open(MBERT).too_long(dataset.spans)
        unwanted = dataset.spans.spread(np.isin(np.arange(dataset.spans.input_count), too_long))
        reason = f"in a {'sentence' if dataset.unit == 'word' else 'text'} too long for the model"
        dataset = dataset.without_spans(unwanted, reason)
    return encoder.vetted(dataset) if encoder else dataset


def inspect_request(request: ProbeSettings, context: Context) -> Inspection:
    """What the dataset offers to probe. If the request names a model, a note shows how it would read an example."""
    if "model" not in request.model_fields_set:
        return inspect_dataset(prepare_dataset(request, context), eligibility_of(request))
    recipe = request.model_dump(include={"pooling", "start_token"})
    encoder = context.open(request.model, request.revision, text_format=request.text_format(), **recipe)
    dataset = prepare_dataset(request, context, encoder)
    return inspect_dataset(encoder.reading(dataset.spans).showing_input(dataset), eligibility_of(request))


def treebank_sentences(
    treebank: str | os.PathLike[str], *, dev_file: str | None = None, test_file: str | None = None
) -> list[list[str]]:
    """A treebank's words, in the order that a file of precomputed vectors must follow.

    Args:
        treebank: A folder, one file, a UD name, or 'sample'.
        dev_file: The dev split, when `treebank` is a single train file.
        test_file: The test split, likewise.
    """
    request = {"dataset": os.fspath(treebank), "dev_file": dev_file, "test_file": test_file}
    return prepare_dataset(parse_settings(ProbeSettings, request), Context()).spans.as_texts().by_text()


def card_corpus(location: str | None, usual_column: str | None, context: Context) -> Inputs | None:
    with blaming("card_corpus", ("file",)):
        return None if location is None else context.inputs(location, "text", usual=usual_column)


def sites_of(encoder: Encoder, layers: Layers, component: str | None, saes: Sequence[Sae]) -> list[Site]:
    """The sites to read, in ascending order. `saes` are those that `read_saes` gave for these layers."""
    if not saes:
        return encoder.sites(layers, component)
    if len(saes) > 1:  # A stored result names the site of only one of them.
        layers, component = "all", component and at_any_layer(component)
    return [site for sae in saes for site in _site_of(encoder, layers, component, sae)]


def _site_of(encoder: Encoder, layers: Layers, component: str | None, sae: Sae) -> list[Site]:
    if sae.component and component == at_any_layer(sae.component):
        component = sae.component
    if not (sae.component or component):
        # These publish SAEs of several sites, which have one width and files that look alike.
        if sae.library in (GemmaScope.name, DictionaryLearning.name):
            raise DimprobeError(
                f"Nothing in {sae.name} says which site it reads. Keep its published path, or give the site: residual, "
                "attention or module:PATH (for Gemma Scope's mlp, module:layers.*.post_feedforward_layernorm).",
                field="site",
            )
        doubt = "does not say which site it reads, and is given the residual. Give the site to be sure."
        sae = replace(sae, doubts=(*sae.doubts, doubt))
    return encoder.sites(layers, component, sae)
