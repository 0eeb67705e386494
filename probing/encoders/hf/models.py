"""Loading Hugging Face models: quietly, without their own code, and once per process."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import torch
import transformers
from transformers.utils import logging as transformers_logging

from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.network import LanguageModel, Network, Prediction
from probing.encoders.hf.subtokens import WordTokenizer
from probing.errors import DimprobeError
from probing.progress import Progress

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
# An unset model_max_length is 1e30.
_NO_LIMIT = 10**9

Model = TypeVar("Model")
_last_model: dict[Hashable, Any] = {}
_last_model_lock = threading.Lock()


@dataclass(frozen=True)
class Architecture:
    """What can be known of a model without its weights."""

    config: Any
    tokenizer: WordTokenizer
    depth: int
    predicts: Prediction | None


@lru_cache(maxsize=1)
def load_architecture(checkpoint: Checkpoint) -> Architecture:
    checkpoint.fetch_tokenizer()
    with _loading(checkpoint):
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, **_LOCAL)
        with torch.device("meta"):
            skeleton = _text_stack(_base_class(config).from_config(config, trust_remote_code=False))
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, **_LOCAL)
        # Without its files a tokenizer still loads, and makes every word unknown.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
            raise ValueError("it has no tokenizer files; save the tokenizer beside the model")
        limits = [tokenizer.model_max_length, _positions(skeleton)]
        positions = min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)
        depth = skeleton.config.get_text_config().num_hidden_layers
        return Architecture(config, WordTokenizer(tokenizer, positions), depth, _prediction(config))


def load_network(
    checkpoint: Checkpoint,
    device: torch.device,
    *,
    allow_pickle: bool,
    untrained_seed: int | None,
    progress: Progress,
) -> Network:
    """The model without its head."""
    config = load_architecture(checkpoint).config
    weights = checkpoint.fetch_weights(allow_pickle, progress) if untrained_seed is None else None

    def load() -> Network:
        if weights is not None:
            model = _pretrained(_base_class(config), checkpoint, weights)
        else:
            with _loading(checkpoint), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(untrained_seed or 0)
                model = _base_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)
        stack = _text_stack(model)
        return _place(stack, stack, checkpoint, device)

    return _keep_last((checkpoint.revision, device, untrained_seed), load, progress)


def load_language_model(
    checkpoint: Checkpoint, device: torch.device, *, allow_pickle: bool, progress: Progress
) -> LanguageModel:
    """The model with its head, for an architecture that predicts words."""
    kind = load_architecture(checkpoint).predicts
    assert kind is not None
    weights = checkpoint.fetch_weights(allow_pickle, progress)

    def load() -> LanguageModel:
        auto_class = (
            transformers.AutoModelForMaskedLM if kind == "masked" else transformers.AutoModelForCausalLM
        )
        model = _pretrained(auto_class, checkpoint, weights)
        stack = getattr(model.base_model, "decoder", model.base_model)  # OPT's head calls it directly.
        return LanguageModel(checkpoint.name, kind, model, _place(model, stack, checkpoint, device))

    return _keep_last((checkpoint.revision, device, kind), load, progress)


def _keep_last(key: Hashable, load: Callable[[], Model], progress: Progress) -> Model:
    """The last model stays loaded, since a worker's next job often wants it."""
    with _last_model_lock:
        if key not in _last_model:
            _last_model.clear()  # First, so that two models never have to fit at once.
            gc.collect()
            progress("loading the model", 0, 1)
            _last_model[key] = load()
            progress("loading the model", 1, 1)
        return _last_model[key]


def _pretrained(auto_class: Any, checkpoint: Checkpoint, weights: str) -> Any:
    with _loading(checkpoint):
        config = load_architecture(checkpoint).config
        if getattr(config, "transformers_weights", weights) != weights:
            raise ValueError(f"its config.json points to other weights than {weights}")
        model, report = auto_class.from_pretrained(
            checkpoint.folder,
            dtype=torch.float32,
            use_safetensors="safetensors" in weights,
            output_loading_info=True,
            **_LOCAL,
        )
    # transformers fills in absent weights at random. Only the pooler's do not matter to us.
    if absent := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise DimprobeError(
            f"{checkpoint.name} lacks {len(absent)} of the weights of a {type(model).__name__}, such as "
            f"{absent[0]}. Use a checkpoint that has them.",
            field="model",
        )
    return model


def _place(model: Any, stack: Any, checkpoint: Checkpoint, device: torch.device) -> Network:
    try:
        model.eval().requires_grad_(False).to(device)
    except torch.OutOfMemoryError:
        raise DimprobeError(
            f"{checkpoint.name} does not fit in the GPU's free memory. Use device 'cpu', or a smaller model.",
            field="device",
        ) from None
    with _loading(checkpoint):
        return Network(stack, load_architecture(checkpoint).depth, device)


def _base_class(config: Any) -> Any:
    # T5's encoders are also published alone, and AutoModel would add a random decoder to those.
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and "t5" in config.model_type:
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def _text_stack(model: Any) -> Any:
    """The part that reads the sentence: of an encoder-decoder, the encoder."""
    is_split = model.config.is_encoder_decoder or "t5" in model.config.model_type
    stack = model.get_encoder() if is_split else model
    if stack.main_input_name != "input_ids":
        raise ValueError(f"a {model.config.model_type} model does not read text")
    return stack


def _prediction(config: Any) -> Prediction | None:
    if config.is_encoder_decoder:
        return None
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "masked"
    return "causal" if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def _positions(stack: Any) -> int | None:
    table = getattr(getattr(stack, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from after the padding's.
    return getattr(stack.config.get_text_config(), "max_position_embeddings", None)


@contextmanager
def _loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Silence transformers' reports and bars, and turn its many kinds of failure into one message."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity(transformers_logging.CRITICAL)
    transformers_logging.disable_progress_bar()
    try:
        yield
    except (DimprobeError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if "trust_remote_code" in str(error):
            cause = (
                "it needs code of its own, which dimprobe never runs. Compute its vectors yourself, and give "
                "them as a .npy file"
            )
        raise DimprobeError(f"Could not load {checkpoint.name}: {cause}.", field="model") from error
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()
