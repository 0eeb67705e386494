"""Giving a model's linear layers the fastest float32 matrix product that this CPU has.

PyTorch sends `linear` to MKL, which on AMD's processors has half the speed of oneDNN, from the same wheel. Which is
faster is measured once for each machine. A layer changes only its class: its weights are neither copied nor packed.
"""

import platform
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from probing.io.disk import remembered

# For fewer rows or weights than these, oneDNN takes longer to start than it saves.
_LEAST_ROWS, _LEAST_WEIGHTS = 4, 2**16
# oneDNN must be this many times as fast, so that noise does not choose between two equals.
_LEAST_GAIN = 1.2
# The activations of transformers that all compute the tanh approximation of GELU, most in six operations.
_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "GELUTanh", "PytorchGELUTanh")


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    fused: tuple[Any, ...] = ("gelu", [], "tanh") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, *fused)


@cache
def onednn_is_faster() -> bool:
    def measure() -> bool:
        inputs, weight = torch.ones(256, 768), torch.ones(1536, 768)
        try:
            onednn = min(timeit.repeat(lambda: _onednn(inputs, weight, None), number=1, repeat=9))
        except (AttributeError, RuntimeError):  # This build or this processor lacks it.
            return False
        usual = min(timeit.repeat(lambda: nn.functional.linear(inputs, weight), number=1, repeat=9))
        return usual > _LEAST_GAIN * onednn

    machine = [platform.machine(), str(dict(torch.cpu.get_capabilities())), torch.__version__]
    return remembered(["oneDNN is faster", *machine], measure)


class _Product(torch.autograd.Function):
    """The gradient is for the inputs alone, since no weight is ever trained."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _onednn(gradient, context.weight.T, None), None, None


class _TanhGelu(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        if getattr(inputs, "has_gelu", False):
            return inputs
        return nn.functional.gelu(inputs, approximate="tanh")


class _FastLayer(nn.Module):
    """Comes before a linear layer's own class, to which it leaves whatever oneDNN would not speed up."""

    weight: nn.Parameter
    bias: nn.Parameter
    # The GELU that takes this layer's output, if there is one. In a tuple, it does not count as a submodule.
    gelu: tuple[nn.Module, ...] = ()

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight.detach().T if isinstance(self, Conv1D) else self.weight.detach()
        is_float32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_large = inputs.numel() >= _LEAST_ROWS * weight.shape[1] and weight.numel() >= _LEAST_WEIGHTS
        if not (is_float32 and is_large):
            return super().forward(inputs)
        bias = None if self.bias is None else self.bias.detach()
        if torch.is_grad_enabled() and inputs.requires_grad:
            return _Product.apply(inputs, weight, bias)
        # A hook on either module must see the layer's output before the activation.
        is_watched = any(each._forward_hooks or each._forward_pre_hooks for each in (self, *self.gelu))
        fuses = bool(self.gelu) and not is_watched
        outputs: Any = _onednn(inputs, weight, bias, fuses)
        outputs.has_gelu = fuses
        return outputs


class _FastLinear(_FastLayer, nn.Linear):  # type: ignore[misc]
    pass


class _FastConv1D(_FastLayer, Conv1D):
    pass


def accelerate(model: nn.Module, sample_output: Callable[[], Tensor]) -> None:
    """Change the classes of the model's linear layers and GELUs. `sample_output` runs it on a small input."""
    fast = {nn.Linear: _FastLinear, Conv1D: _FastConv1D}
    for module in model.modules():
        if type(module).__name__ in _TANH_GELUS and type(module).__module__.startswith("transformers."):
            module.__class__ = _TanhGelu
        elif type(module) in fast and _is_plain_on_cpu(module.weight) and onednn_is_faster():
            module.__class__ = fast[type(module)]
    if any(isinstance(module, _TanhGelu) for module in model.modules()):
        _fuse_gelus(model, sample_output)


def _is_plain_on_cpu(weight: Any) -> bool:
    """Quantised weights are of other classes."""
    return type(weight) is nn.Parameter and weight.is_cpu


def _fuse_gelus(model: nn.Module, sample_output: Callable[[], Tensor]) -> None:
    """Have each layer apply the GELU that its output goes straight into, unless that changes the model's output."""
    layers = [module for module in model.modules() if isinstance(module, _FastLayer)]
    outputs: dict[nn.Module, Tensor] = {}

    def pair(gelu: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        for layer in layers:
            if outputs.get(layer) is inputs[0]:
                layer.gelu = (gelu,)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _FastLayer):
                hooks.enter_context(
                    module.register_forward_hook(lambda own, _, out: outputs.update({own: out}))
                )
            elif isinstance(module, _TanhGelu):
                hooks.enter_context(module.register_forward_pre_hook(pair))
        before = sample_output()
    if (sample_output() - before).norm() > 1e-4 * before.norm():
        for layer in layers:
            layer.gelu = ()


def lay_out_by_rows(model: nn.Module) -> None:
    """Store GPT-2's transposed weights as other models' are, which oneDNN reads a tenth faster. Their shapes stay."""
    for module in model.modules():
        weight: Any = getattr(module, "weight", None)
        if type(module) is Conv1D and _is_plain_on_cpu(weight) and onednn_is_faster():
            weight.data = weight.data.T.contiguous().T
