"""The library's functions: dimprobe from a script or a notebook."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas

from probing.data.inputs import Inputs
from probing.data.reading import inputs_in_list
from probing.data.tables.formats import tables_in_memory
from probing.errors import DimprobeError
from probing.operations.activations import Activations, read_activations, read_subtokens
from probing.operations.context import Context
from probing.operations.inputs import open_model, prepare_dataset
from probing.operations.probe import probe
from probing.operations.stored import with_probes
from probing.operations.study import study as run_study
from probing.outcomes.ablate import AblateOutcome
from probing.outcomes.answer import AnswerOutcome
from probing.outcomes.cards import CardsOutcome
from probing.outcomes.folders import read_outcome, read_probe
from probing.outcomes.monitor import Monitor, MonitorOutcome
from probing.outcomes.patch import PatchOutcome
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.steer import SteerOutcome
from probing.outcomes.study import StudyOutcome
from probing.outcomes.transfer import TransferOutcome
from probing.schema.ablation import AblateSettings
from probing.schema.answers import AnswerSettings
from probing.schema.applications import TransferSettings
from probing.schema.cards import CardsSettings
from probing.schema.edits import PatchSettings, SteerSettings
from probing.schema.fields import IN_MEMORY, as_json
from probing.schema.monitoring import MonitorSettings
from probing.schema.names import is_name, place_of
from probing.schema.probe_request import MBERT, CorpusSettings, EmbeddingSettings, Pooling, ProbeSettings
from probing.schema.signatures import takes
from probing.studies.request import StudySettings, study_fields

_DECIDE_THE_VECTORS = {
    *EmbeddingSettings.model_fields,
    *CorpusSettings.model_fields,
    "preset",
    "labels_from",
    "min_confidence",
}
_ONLY_FOR_PROBING = ProbeSettings.model_fields.keys() - _DECIDE_THE_VECTORS


@takes(ProbeSettings, without={"dataset"})
def run(
    data: Any,
    *,
    model: Any = MBERT,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **options: Any,
) -> ProbeOutcome:
    """Find the dimensions of a model that encode a dataset's labels.

    With no layer, site or SAE named, it selects 20 from all the MLP neurons, as `preset="neurons"` does.

    Args:
        data: A path or a name, a DataFrame, a Hugging Face dataset, or a mapping from splits to those.
        model: A Hugging Face name or folder, a file of vectors, or a Hugging Face model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
    """
    context = Context(allow_pickle=allow_pickle)
    fields = options | {"dataset": data, "model": context.hold_model(model, tokenizer)}
    with context.python_call(ProbeSettings, fields, quiet) as request:
        outcome = with_probes(probe(request, context))

    def later() -> Context:
        held = dict(context.in_memory)
        if request.model in held:
            held[request.model] = held[request.model].again()
        return Context(request.device, allow_pickle, in_memory=held)

    return outcome.continued_in(later)


@takes(ProbeSettings, without={"dataset", *_ONLY_FOR_PROBING})
def activations(
    data: Any,
    *,
    model: Any = MBERT,
    dimensions: Sequence[int | str] = (),
    pooling: Pooling | Literal["none"] = "mean",
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Activations:
    """The vectors that `run` would probe, with the layers side by side.

    Args:
        data: What `run` takes, or a list of texts.
        dimensions: Keep only these, by number or by name, as L4.mlp.669 or L3N669. Names imply their site and layers.
        pooling: How an example's sub-tokens become one row. 'none' gives a row for each sub-token of each text.
        model: A Hugging Face name or folder, a file of vectors, or a Hugging Face model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
    """
    for name in sorted(options.keys() & _ONLY_FOR_PROBING):
        raise DimprobeError(f"{name} is for probing, and changes no vector. Leave it out.", field=name)
    texts = inputs_in_list(data, "text") if isinstance(data, list | tuple | pandas.Series) else None
    if texts is not None and not len(texts):
        raise DimprobeError("There are no texts. Give at least one.", field="data")
    context = Context(allow_pickle=allow_pickle)
    given = [dimensions] if isinstance(dimensions, str | int) else as_json({"given": dimensions})["given"]
    if given and all(isinstance(each, str) and is_name(each) for each in given):
        options = place_of(given) | options
    fields = options | {
        "pooling": "mean" if pooling == "none" else pooling,
        "dataset": IN_MEMORY if texts else data,
        "model": context.hold_model(model, tokenizer),
    }
    with context.python_call(ProbeSettings, fields, quiet) as request:
        encoder, sites, notes = open_model(request.model_copy(update={"joint": True}), context)
        read = texts or prepare_dataset(request, context, encoder).noting(*notes)
        spans = read if isinstance(read, Inputs) else read.spans
        encoder = encoder.reading(spans)
        if pooling == "none":
            return read_subtokens(spans.as_texts(), encoder, sites(), given, context.progress)
        return read_activations(read, encoder, sites(), given, context.progress)


@takes(StudySettings)
def study(
    source: str | os.PathLike[str] | None = None,
    *,
    datasets: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **options: Any,
) -> StudyOutcome:
    """Probe many datasets with many models, and compare them.

    Args:
        source: A TOML file or a named study, whose fields those given here beat.
        datasets: A list of datasets, or a mapping from names to data, which may then be in memory.
        model: Stands for `models` of one, and may be in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
    """

    context = Context(allow_pickle=allow_pickle)
    if model is not None:
        if "models" in options:
            raise DimprobeError("Give model or models, not both.", field="models")
        options["models"] = [context.hold_model(model, tokenizer)]
    if isinstance(datasets, Mapping):
        options["datasets"] = []
        for name, data in datasets.items():
            if not isinstance(data, str | os.PathLike):
                context.in_memory[f"{name}{IN_MEMORY}"], data = tables_in_memory(data), f"{name}{IN_MEMORY}"
            options["datasets"].append({"name": name, "dataset": data})
    elif any(hasattr(each, "columns") or hasattr(each, "features") for each in datasets or ()):
        raise DimprobeError('Name the datasets that are in memory, as in {"en": frame, …}.', field="datasets")
    elif datasets is not None:
        options["datasets"] = datasets
    in_file = study_fields(os.fspath(source)) if source else {}
    with context.python_call(StudySettings, in_file | options, quiet) as request:
        return run_study(request.located(), context)


@takes(CardsSettings, without={"result", "attributes", "layers", "dataset"})
def cards(
    dimensions: str | Sequence[str],
    *,
    model: Any,
    card_corpus: Any = None,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **options: Any,
) -> CardsOutcome:
    """What any dimensions of a model respond to, and the vocabulary that they promote. No probe or label is needed.

    Args:
        dimensions: Their names, as L4.mlp.669 or, with layers counted from 0, L3N669.
        model: A Hugging Face name or folder, or a Hugging Face model in memory.
        card_corpus: A file, a table in memory, or a list. Default: a few assorted texts.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
    """
    from probing.operations.cards import cards  # noqa: PLC0415 (scikit-learn)

    context = Context(allow_pickle=allow_pickle)
    fields = options | {"dimensions": dimensions, "card_corpus": card_corpus}
    fields["model"] = context.hold_model(model, tokenizer)
    with context.python_call(CardsSettings, fields, quiet) as request:
        return cards(request, context)


@takes(AblateSettings, without={"dataset"})
def ablate(
    data: Any,
    *,
    model: Any = None,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **options: Any,
) -> AblateOutcome:
    """Find the neurons that a model relies on for each value of a label, and ablate them.

    Args:
        data: What `run` takes. With `dimensions`, a list of texts will do.
        model: A causal or masked Hugging Face model: its name, its folder, or the model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
    """
    from probing.operations.ablate import ablate  # noqa: PLC0415 (torch)

    context = Context(allow_pickle=allow_pickle)
    data = pandas.DataFrame({"text": data}) if isinstance(data, list | tuple) else data
    fields = options | {
        "dataset": data,
        "model": None if model is None else context.hold_model(model, tokenizer),
    }
    with context.python_call(AblateSettings, fields, quiet) as request:
        return ablate(request, context)


@takes(PatchSettings)
def patch(
    pairs: Any,
    *,
    model: Any,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **options: Any,
) -> PatchOutcome:
    """Patch a language model's dimensions on minimal pairs, and see whether its answers follow.

    Args:
        pairs: A file or a folder of minimal pairs, or a table in memory.
        model: A causal or masked Hugging Face model: its name, its folder, or the model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
    """
    from probing.operations.patch import patch  # noqa: PLC0415 (torch)

    context = Context(allow_pickle=allow_pickle)
    fields = options | {"pairs": pairs, "model": context.hold_model(model, tokenizer)}
    with context.python_call(PatchSettings, fields, quiet) as request:
        return patch(request, context)


@takes(SteerSettings)
def steer(result: Any, prompts: Any, *, quiet: bool = False, **options: Any) -> SteerOutcome:
    """Steer a probe's model toward a value by the neurons with most effect, beside controls.

    Args:
        result: A probe's outcome, or the folder of its files.
        prompts: A file, a table in memory, or a list of texts or of conversations.
        quiet: Show no progress bar.
    """
    from probing.operations.steer import steer  # noqa: PLC0415 (torch)

    return _probe_in(result).follow_up(steer, SteerSettings, options | {"prompts": prompts}, quiet)


@takes(MonitorSettings)
def monitor(result: Any, texts: Any, *, quiet: bool = False, **options: Any) -> MonitorOutcome:
    """Flag the texts in which a probe's value occurs anywhere, at a set rate of false alarms.

    Args:
        result: A probe's outcome, or the folder of its files.
        texts: A file, a table in memory, or a list of texts or of conversations. So is `calibration`.
        quiet: Show no progress bar.
    """
    from probing.operations.monitor import monitor  # noqa: PLC0415 (torch)

    return _probe_in(result).follow_up(monitor, MonitorSettings, options | {"texts": texts}, quiet)


@takes(TransferSettings, without={"dataset"})
def transfer(result: Any, data: Any, *, quiet: bool = False, **options: Any) -> TransferOutcome:
    """Score a probe, unchanged, on a second labelled dataset, beside both baselines.

    Args:
        result: A probe's outcome, or the folder of its files.
        data: The second dataset, given as it is to `run`.
        quiet: Show no progress bar.
    """
    from probing.operations.transfer import transfer  # noqa: PLC0415 (scikit-learn)

    return _probe_in(result).follow_up(transfer, TransferSettings, options | {"dataset": data}, quiet)


def _probe_in(result: Any) -> ProbeOutcome:
    return result if isinstance(result, ProbeOutcome) else read_probe(Path(result).expanduser().absolute())


@takes(AnswerSettings)
def answer(
    questions: Any,
    *,
    model: Any,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **options: Any,
) -> AnswerOutcome:
    """Put questions to a model, and label each by its answer. `to_dataframe()` is then a table for `run`.

    Args:
        questions: A file, or a table in memory.
        model: A causal Hugging Face model: its name, its folder, or the model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
    """
    from probing.operations.answer import answer  # noqa: PLC0415 (torch)

    context = Context(allow_pickle=allow_pickle)
    fields = options | {"questions": questions, "model": context.hold_model(model, tokenizer)}
    with context.python_call(AnswerSettings, fields, quiet) as request:
        return answer(request, context)


def load(
    folder: str | os.PathLike[str],
    *,
    model: Any = None,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    device: str = "auto",
) -> Any:
    """Read an outcome back. That of a probe comes with its fitted probes.

    Args:
        folder: One that `save`, `--out` or a job's `download` wrote, or one result's folder in it. Or a
            saved monitor's file.
        model: Where the probed model is now, or that model in memory. Default: as the results name it.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        device: Where `predict`, `cards` and `steer` are to compute.
    """

    def later() -> Context:
        context = Context(device, allow_pickle)
        context.substitute = None if model is None else context.hold_model(model, tokenizer)
        return context

    path = Path(folder).expanduser().absolute()
    if path.is_file():
        return Monitor.load(path).continued_in(later)
    outcome = read_outcome(path) or read_probe(path)
    return (
        with_probes(outcome).continued_in(later)
        if isinstance(outcome, ProbeOutcome)
        else outcome.stored_in(lambda: path)
    )
