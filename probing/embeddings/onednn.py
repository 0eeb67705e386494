"""Running a model's linear layers through oneDNN, which on AMD's CPUs is about a tenth faster than MKL."""

import os
import platform

import torch
from torch import Tensor, nn

# oneDNN and PyTorch each keep a kernel for every shape of batch, 1,024 by default, and pin 0.5 GB with them.
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KERNELS_KEPT = "32"


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or input.requires_grad:
            return super().forward(input)
        return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")


def use_onednn(model: nn.Module) -> None:
    """For a frozen float32 model on the CPU. Does nothing where PyTorch lacks the operator."""
    for name in _KERNEL_CACHES:
        os.environ.setdefault(name, _KERNELS_KEPT)
    if platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _Linear
