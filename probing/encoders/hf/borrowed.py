"""A Hugging Face model that the caller holds in memory, and how the cache knows it."""

import copy
import hashlib
import uuid
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import transformers
from torch import nn

from probing.encoders.encoder import Objective
from probing.encoders.hf.models import LanguageModel, Model, below_head, explained, probed_stack
from probing.encoders.hf.preprocessing import TokenCollator
from probing.encoders.hf.runner import Runner, weights_kept
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.progress import Progress
from probing.schema.fields import IN_MEMORY

# Only modules from these packages are cached. Other code may depend on state that we cannot inspect.
_KNOWN_CODE = ("torch.", "transformers.", "kernels.", "peft.")
_HASHED_AS_WEIGHTS = {"_parameters": None, "_modules": None}


class BorrowedModel(Model):
    """A model that the caller holds in memory. We run a copy that shares its weights, and leave its modes and hooks."""

    def __init__(self, model: object, tokenizer: Any) -> None:
        self._given = model, tokenizer
        original = _transformer_in(model)
        reads_text = original.main_input_name == "input_ids" and not hasattr(original, "logit_scale")
        if not reads_text:  # A processor may bundle ours with a tokenizer.
            tokenizer = getattr(tokenizer, "image_processor", None) or getattr(
                tokenizer, "feature_extractor", tokenizer
            )
        if tokenizer is None or reads_text != isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            needed = "tokenizer" if reads_text else "processor"
            raise DimprobeError(
                f"A model in memory needs its {needed}. Pass it as tokenizer=.", field="tokenizer"
            )
        name = f"{PurePath(original.name_or_path).name or type(original).__name__}{IN_MEMORY}"
        with explained(name):
            self._model = copy.deepcopy(original, weights_kept(original)).eval()
            tokenizer = copy.deepcopy(tokenizer)
            self._stack = probed_stack(self._model.base_model)
            if reads_text and len(tokenizer) > (known := self._stack.get_input_embeddings().weight.shape[0]):
                raise ValueError(
                    f"it has {known:,} tokens and the tokenizer {len(tokenizer):,}; pass its own tokenizer"
                )
            structure = _structure(self._stack)
            super().__init__(name, "", self._model.config, tokenizer, self._stack)
            self._template_revision = digest_of(tokenizer.chat_template if reads_text else None)
            self.is_known = structure is not None
            self._runner = self._runner_of(self._stack)
            reading = self.tokenizer().description() if reads_text else tokenizer.to_json_string()
            self.revision = digest_of([_weights_digest(self._stack), reading])
            # A hash of the weights and of one output, which reveals a disabled adapter. It detects changes, but does
            # not key the cache.
            self._fingerprint = digest_of([self.revision, self._runner.sample_output().tolist()])
            self.cache_key = digest_of([self._fingerprint, structure or uuid.uuid4().hex])
        if self._model.get_output_embeddings() is None:
            self.predicts = None

    def again(self) -> "BorrowedModel":
        """The caller's model as it is now. Raises if it no longer computes what it did."""
        now = BorrowedModel(*self._given)
        if now._fingerprint != self._fingerprint:
            raise DimprobeError(
                f"{self.name} has changed since the probe was fitted. Probe it again.", field="model"
            )
        return now

    def _own_type(self) -> object:
        return self._runner.dtype

    def template_revision(self) -> str:
        return self._template_revision

    def runner(self, device: str, dtype: str, progress: Progress, layer: int) -> Runner:
        """The runner. The model stays on its own device, in its own type."""
        return self._runner

    def language_model(self, kind: Objective, device: str, dtype: str, progress: Progress) -> LanguageModel:
        return self._with_head(kind, self._model)

    def classifier(self, device: str, progress: Progress) -> Runner:
        return self._runner_of(self._stack, model=self._model)

    def _architectures(self) -> list[str]:
        return [type(self._model).__name__]

    def untied_head(self, progress: Progress) -> torch.Tensor | None:
        return getattr(self._model.get_output_embeddings(), "weight", None)


def runners_of(model: object) -> tuple[Runner, Runner]:
    """Two runners: one on a copy of the caller's modules, for measuring, and one on the originals, for editing.

    Measuring runs the model and sets options, and transformers leaves hooks behind when asked for hidden states.
    """
    original = _transformer_in(model)
    with explained(type(original).__name__):
        twin = copy.deepcopy(original, weights_kept(original)).eval()
        stack = below_head(twin)
        measured = Runner(stack, stack.config.get_text_config().num_hidden_layers, TokenCollator())
    originals = dict(zip(map(id, twin.modules()), original.modules(), strict=True))
    return measured, measured.copy_with(originals)


def _transformer_in(model: object) -> Any:
    """The transformer inside PEFT, DataParallel, torch.compile or the caller's own module, with any adapters."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    found = [module for module in modules if isinstance(module, transformers.PreTrainedModel)]
    if not found or not set(found) <= set(found[0].modules()):
        raise DimprobeError(
            f"This {type(model).__name__} holds {'several' if found else 'no'} Hugging Face models. Pass one, its "
            "name or its folder; or fit a DimensionProbe on vectors of your own.",
            field="model",
        )
    if any(
        getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False)
        for module in modules
    ):
        raise DimprobeError(
            "This PEFT model learns a prompt, which is no part of the transformer and cannot be probed here. Fit a "
            "DimensionProbe on its hidden states, or pass model.get_base_model() to probe it without the prompt.",
            field="model",
        )
    return found[0]


def _weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise ValueError(f"{name} is not in memory; load all its weights, or pass its name or folder")
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(_bytes_of(tensor))
    return digest.hexdigest()


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _structure(model: nn.Module) -> list[Any] | None:
    """All that decides a model's output besides its weights. None if a hook or a module is the caller's own code."""
    everywhere = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    try:
        return [_described(everywhere)] + [
            [name, _described([type(module), type(module).forward, vars(module) | _HASHED_AS_WEIGHTS])]
            for name, module in model.named_modules()
        ]
    except (LookupError, RecursionError):
        return None


def _described(value: Any) -> Any:
    """A setting as JSON. Raises LookupError at one whose effect cannot be told from its description."""
    if value is None or isinstance(value, int | float | str | Enum | torch.dtype | torch.device):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(_bytes_of(value)).hexdigest()
    if isinstance(value, dict):
        return [_described(pair) for pair in value.items()]
    if isinstance(value, list | tuple | set):
        return [_described(each) for each in (sorted(value, key=repr) if isinstance(value, set) else value)]
    code = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
    # A function that wraps another takes that one's module, but keeps its own globals.
    modules = [code.__module__, getattr(code, "__globals__", {}).get("__name__", code.__module__)]
    if not all(f"{module}.".startswith(_KNOWN_CODE) for module in modules):
        raise LookupError(code)
    return [
        *modules,
        code.__qualname__,
        None if code is value else _described(getattr(value, "__dict__", id(value))),
    ]
