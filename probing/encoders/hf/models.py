"""Hugging Face models, loaded once per process and without their own code."""

import copy
import gc
import json
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from accelerate import dispatch_model, infer_auto_device_map

from probing.devices import resolve_device, warn_if_too_large
from probing.encoders.encoder import Objective, check_medium
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.experts import experts_at, neuron_site
from probing.encoders.hf.hooks import block_lists, head_width, layer_of
from probing.encoders.hf.lens import stored_unembedding
from probing.encoders.hf.media import MEDIUM_OF_INPUT, collator_of
from probing.encoders.hf.preprocessing import TokenCollator
from probing.encoders.hf.products import lay_out_by_rows
from probing.encoders.hf.runner import Collator, Runner, quietly
from probing.encoders.hf.subtokens import SpanTokenizer
from probing.errors import DimprobeError, first_line
from probing.progress import Progress
from probing.schema.fields import Medium

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
# An unset model_max_length is 1e30.
_NO_LIMIT = 10**9
# The rest of a GPU's free memory is for the batches.
_SHARE_FOR_WEIGHTS = 0.85
_WORTH_CUTTING = 2**31
"""A model smaller than this is loaded whole, since its next use may need a deeper layer."""
_CHOOSES_CODE = re.compile(r"(attn|experts)_implementation|use_kernels|kernel_config")

_CLASSIFIED = {"text": "Sequence", "pictures": "Image", "sound": "Audio"}
# No vector depends on these weights: a pooler, and what wav2vec2 masks with in training.
_UNUSED_WEIGHTS = re.compile("pooler|masked_spec_embed")
Loaded = TypeVar("Loaded")

_last_model: dict[Hashable, Any] = {}
_last_model_lock = threading.Lock()


@dataclass(frozen=True)
class LanguageModel:
    name: str
    kind: Objective
    runner: Runner
    """The runner of the model with its head."""
    tokenizer: SpanTokenizer

    @property
    def model(self) -> Any:
        return self.runner.model


class Model(ABC):
    """A model's shape and its tokenizer or processor, which are cheap to know, and the way to its weights."""

    is_known = True
    """False if it holds code of a caller's own."""

    def __init__(self, name: str, revision: str, config: Any, tokenizer: Any, stack: Any) -> None:
        self.name, self.revision, self.config = name, revision, config
        self._stack = stack  # It may have no weights.
        self.medium = MEDIUM_OF_INPUT[stack.main_input_name]
        self.predicts = _prediction(config) if self.medium == "text" else None
        own = stack.config.get_text_config() if self.medium == "text" else stack.config
        self.depth: int = len(own.depths) if hasattr(own, "depths") else own.num_hidden_layers
        if self.medium != "text":
            self._processor = tokenizer
            return
        limits = [tokenizer.model_max_length, _positions(stack)]
        positions = min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)
        self._bare = self._started = SpanTokenizer(tokenizer, positions)
        if self.predicts == "causal":
            self._started = self._bare.with_start_token(stack.config)

    @property
    def half_type(self) -> str | None:
        """bfloat16 or float16, if the weights were saved or are held in that."""
        name = str(self._own_type()).removeprefix("torch.")
        return name if name in ("bfloat16", "float16") else None

    @property
    def classes(self) -> list[str]:
        """What a classifier's outputs are called, in order. Any other model has none."""
        is_classifier = any("Classification" in name for name in self._architectures())
        return [self.config.id2label[at] for at in range(self.config.num_labels)] if is_classifier else []

    def _architectures(self) -> list[str]:
        return self.config.architectures or []

    def _own_type(self) -> object:
        return self.config.dtype or self.config.get_text_config().dtype

    def head_width(self, layer: int) -> int:
        return head_width(self._stack, self.depth, layer)

    def layer_of(self, path: str) -> int:
        return layer_of(self._stack, self.depth, path)

    def neuron_site(self) -> str | None:
        return neuron_site(self._stack, self.depth)

    def experts_at(self, layer: int) -> tuple[int, int] | None:
        return experts_at(self._stack, self.depth, layer)

    def tokenizer(self, start_token: bool = True) -> SpanTokenizer:
        check_medium(self.name, self.medium, "text")
        return self._started if start_token else self._bare

    @abstractmethod
    def runner(self, device: str, dtype: str, progress: Progress, layer: int) -> Runner:
        """The model without its head, at least as far up as this layer."""

    @abstractmethod
    def language_model(self, kind: Objective, device: str, dtype: str, progress: Progress) -> LanguageModel:
        """The model with its head."""

    @abstractmethod
    def classifier(self, device: str, progress: Progress) -> Runner:
        """The model with its head, if it has `classes`."""

    @abstractmethod
    def untied_head(self, progress: Progress) -> torch.Tensor | None:
        """The head's own matrix, (vocabulary, width), if there is one."""

    def unembedding(self, runner: Runner, progress: Progress) -> torch.Tensor | None:
        """The head's weights, found without loading the model a second time."""
        if _prediction(self.config) is None:
            return None
        # A model of text and images has two configurations, which may disagree.
        tied = [
            getattr(each, "tie_word_embeddings", False)
            for each in (self.config, self.config.get_text_config())
        ]
        stored = None if all(tied) else self.untied_head(progress)
        return runner.stack.get_input_embeddings().weight if stored is None and any(tied) else stored

    def untrained_runner(self, seed: int, device: str, dtype: str, progress: Progress) -> Runner:
        def load() -> Runner:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                model = _base_class(self.config).from_config(
                    self.config, dtype=dtype, trust_remote_code=False
                )
            return self._runner_of(probed_stack(_placed(model.eval().requires_grad_(False), device)))

        return self._kept((device, dtype, seed), load, progress)

    def _kept(self, how: Hashable, load: Callable[[], Loaded], progress: Progress) -> Loaded:
        """Load a model, or reuse the last one, which stays loaded since a worker's next job often wants it."""
        with _last_model_lock:
            if (key := (self.revision, how)) not in _last_model:
                _last_model.clear()  # Cleared first, so that two models never have to fit at once.
                gc.collect()
                progress("loading the model", 0, 1)
                with explained(self.name):
                    _last_model[key] = load()
                progress("loading the model", 1, 1)
            return _last_model[key]

    def _runner_of(self, stack: Any, depth: int | None = None, model: Any = None) -> Runner:
        collator: Collator = (
            TokenCollator(self._bare.padding, self._bare.segment_end)
            if self.medium == "text"
            else collator_of(self._processor, stack)
        )
        return Runner(
            stack,
            depth or self.depth,
            collator,
            model,
            is_known=self.is_known,
        )

    def _with_head(self, kind: Objective, model: Any) -> LanguageModel:
        return LanguageModel(
            self.name, kind, self._runner_of(below_head(model), model=model), self.tokenizer()
        )


class StoredModel(Model):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        checkpoint.fetch_tokenizer()
        with explained(checkpoint.name):
            config = _config_in(checkpoint.folder)
            with torch.device("meta"):
                skeleton = _base_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)
            self._parameters, self._class = skeleton.num_parameters(), type(skeleton)
            stack = probed_stack(skeleton)
            reader = _reader_in(checkpoint.folder, MEDIUM_OF_INPUT[stack.main_input_name])
            super().__init__(checkpoint.name, checkpoint.revision, config, reader, stack)

    def runner(self, device: str, dtype: str, progress: Progress, layer: int) -> Runner:
        # One block more, since the last one's output is read after the final norm.
        blocks, kept = min(layer + 1, self.depth), _last_model.get((self.revision, (device, dtype)))
        if kept and kept.depth >= blocks:
            return kept
        lists = block_lists(self._stack, self.depth)
        # A second request for a deeper layer loads the whole model, so a model is loaded twice at most.
        if kept or len(lists) != 1 or self._bytes(dtype, self.depth) < _WORTH_CUTTING:
            blocks = self.depth
        _last_model.pop((self.revision, (device, dtype)), None)
        del kept
        warn_if_too_large(self.name, self._bytes(dtype, blocks), dtype, device)
        weights = self._checkpoint.fetch_weights(progress)

        def load() -> Runner:
            kind = _base_class(self.config) if blocks == self.depth else _cut_to(blocks, self._class, *lists)
            return self._runner_of(
                probed_stack(self._pretrained(kind, weights, device, dtype, blocks)), blocks
            )

        return self._kept((device, dtype), load, progress)

    def language_model(self, kind: Objective, device: str, dtype: str, progress: Progress) -> LanguageModel:
        weights = self._checkpoint.fetch_weights(progress)
        auto_class = transformers.AutoModelForMaskedLM if kind == "masked" else _causal_class(self.config)

        def load() -> LanguageModel:
            return self._with_head(kind, self._pretrained(auto_class, weights, device, dtype, self.depth))

        return self._kept((device, dtype, kind), load, progress)

    def untied_head(self, progress: Progress) -> torch.Tensor | None:
        with explained(self.name):
            return stored_unembedding(self._checkpoint.folder / self._checkpoint.fetch_weights(progress))

    def classifier(self, device: str, progress: Progress) -> Runner:
        """The model with a head that sorts its inputs into classes."""
        weights = self._checkpoint.fetch_weights(progress)
        auto_class = getattr(transformers, f"AutoModelFor{_CLASSIFIED[self.medium]}Classification")

        def load() -> Runner:
            model = self._pretrained(auto_class, weights, device, "float32", self.depth)
            return self._runner_of(probed_stack(model.base_model), model=model)

        return self._kept((device, "classifier"), load, progress).at("float32")

    def _bytes(self, dtype: str, blocks: int) -> int:
        """The size of the weights, counting only the lowest `blocks`."""
        left_out = (
            block for each in block_lists(self._stack, self.depth).values() for block in each[blocks:]
        )
        spared = sum(weight.numel() for block in left_out for weight in block.parameters())
        return (self._parameters - spared) * getattr(torch, dtype).itemsize

    def _pretrained(self, auto_class: Any, weights: str, device: str, dtype: str, blocks: int) -> Any:
        if getattr(self.config, "transformers_weights", weights) != weights:
            raise ValueError(f"its config.json points to other weights than {weights}")
        model, report = auto_class.from_pretrained(
            self._checkpoint.folder,
            config=copy.deepcopy(self.config),
            dtype=dtype,
            **placement(self._bytes(dtype, blocks), resolve_device(device)),
            use_safetensors="safetensors" in weights,
            output_loading_info=True,
            use_kernels=False,  # Otherwise a GPU would fetch code from the Hub, and run it.
            **_LOCAL,
        )
        # transformers fills in absent weights at random.
        if absent := sorted(name for name in report["missing_keys"] if not _UNUSED_WEIGHTS.search(name)):
            raise DimprobeError(
                f"{self.name} lacks {len(absent)} of the weights of a {type(model).__name__}, such as "
                f"{absent[0]}. Use a checkpoint that has them.",
                field="model",
            )
        lay_out_by_rows(model)
        return model.eval().requires_grad_(False)


def _reader_in(folder: Path, medium: Medium) -> Any:
    """The model's tokenizer or processor."""
    if medium == "pictures":
        # By its short name, transformers 5.17 asks for torchvision.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor  # noqa: PLC0415

        return AutoImageProcessor.from_pretrained(folder, backend="pil", **_LOCAL)
    if medium == "sound":
        return transformers.AutoFeatureExtractor.from_pretrained(folder, **_LOCAL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True, **_LOCAL)
    # Without its files a tokenizer still loads, and makes every word unknown.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError("it has no tokenizer files; save the tokenizer beside the model")
    return tokenizer


@lru_cache(maxsize=1)
def stored_model(checkpoint: Checkpoint, revision: str) -> StoredModel:
    """The cached `StoredModel`. The revision is part of the key, so that a folder whose files changed is read again."""
    return StoredModel(checkpoint)


def _cut_to(blocks: int, whole: Any, path: str) -> Any:
    """A model class without its upper blocks. Its configuration stays, since a block may depend on the depth."""

    def build(model: Any, config: Any) -> None:
        whole.__init__(model, config)
        del probed_stack(model).get_submodule(path)[blocks:]

    return type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})


def placement(size: int, device: torch.device) -> dict[str, Any]:
    """Where weights of this many bytes go. They are spread over every visible GPU only if one is too small."""
    if device.type != "cuda":
        return {}
    torch.cuda.empty_cache()
    if torch.cuda.device_count() == 1 or size <= _SHARE_FOR_WEIGHTS * torch.cuda.mem_get_info()[0]:
        return {"device_map": {"": device}}
    room = {
        gpu: int(_SHARE_FOR_WEIGHTS * torch.cuda.mem_get_info(gpu)[0])
        for gpu in range(torch.cuda.device_count())
    }
    if size > sum(room.values()):
        raise torch.OutOfMemoryError
    return {"device_map": "balanced", "max_memory": room}


def _placed(model: Any, device: str) -> Any:
    """A model that was built in the host's memory, put where loading it would have."""
    chosen = resolve_device(device)
    if not (room := placement(model.get_memory_footprint(), chosen).get("max_memory")):
        return model.to(chosen)
    whole = list(model._no_split_modules or ())
    return dispatch_model(model, infer_auto_device_map(model, room, whole))


def _config_in(folder: Path) -> Any:
    """Without the entries by which a file could have transformers fetch a kernel from the Hub and run it."""

    def harmless(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: entry for name, entry in entries.items() if not _CHOOSES_CODE.search(name)}

    kind = type(transformers.AutoConfig.from_pretrained(folder, **_LOCAL))
    written, _ = kind.get_config_dict(folder, local_files_only=True)
    config = kind.from_dict(json.loads(json.dumps(written), object_hook=harmless))
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        # PyTorch's fused attention has no soft cap, which Gemma 2 needs.
        config._attn_implementation = "eager"
    return config


def _base_class(config: Any) -> Any:
    # T5's encoders are also published alone, and AutoModel would add a random decoder to those.
    alone = config.model_type in ("t5", "mt5", "umt5") or (
        "t5" in config.model_type and not config.is_encoder_decoder
    )
    return transformers.AutoModelForTextEncoding if alone else transformers.AutoModel


def probed_stack(model: Any) -> Any:
    """The part that is probed: an encoder-decoder's encoder, a multimodal model's language model, or CLIP's vision."""
    is_split = model.config.is_encoder_decoder or "t5" in model.config.model_type
    is_clip = hasattr(model, "vision_model") and hasattr(model, "logit_scale")
    part = "vision_model" if is_clip else "language_model"
    stack = model.get_encoder() if is_split else getattr(model, part, model)
    if stack.get_output_embeddings() is not None:
        stack = stack.model  # Llama 4's still has its head.
    if stack.main_input_name not in MEDIUM_OF_INPUT:
        raise ValueError(f"a {model.config.model_type} model reads neither text, pictures nor sound")
    return stack


def below_head(model: Any) -> Any:
    base = probed_stack(model.base_model)
    return getattr(base, "decoder", base)  # OPT's head calls it directly.


def _prediction(config: Any) -> Objective | None:
    if config.is_encoder_decoder:
        return None
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "masked"
    return "causal" if _causal_class(config) else None


def _causal_class(config: Any) -> Any:
    """Mistral 3 is known to transformers only as a model of images and text, which reads text alone too."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if reads_images else None


def _positions(stack: Any) -> int | None:
    table = getattr(getattr(stack, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from after the padding's.
    return getattr(stack.config.get_text_config(), "max_position_embeddings", None)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Quietly, and with transformers' many kinds of failure turned into one message."""
    try:
        with quietly():
            yield
    except (DimprobeError, MemoryError):
        raise
    except torch.OutOfMemoryError:
        raise DimprobeError(
            f"{name} does not fit in the free memory of this worker's GPUs. Use precision 'bfloat16', more GPUs, "
            "or device 'cpu'.",
            field="device",
        ) from None
    except Exception as error:
        cause = first_line(error)
        if isinstance(error, ImportError):
            cause = (
                f"it needs a package that is not installed. {' '.join(str(error).split())[:300].rstrip('.')}"
            )
        if "trust_remote_code" in str(error):
            cause = (
                "it needs code of its own, which dimprobe never runs. Compute its vectors yourself, and give "
                "them as a .npy file"
            )
        raise DimprobeError(f"Could not load {name}: {cause}.", field="model") from error
