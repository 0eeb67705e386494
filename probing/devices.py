"""Where torch computes, and in what arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from probing.errors import DimprobeError


def resolve_device(name: str) -> torch.device:
    """`auto` is CUDA where there is a GPU, and the CPU elsewhere."""
    if name not in ("auto", "cpu", "cuda"):
        raise DimprobeError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda.", field="device")
    if name == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise DimprobeError("PyTorch finds no CUDA GPU on this machine. Use device 'cpu'.", field="device")
    return torch.device("cpu")


@contextmanager
def arithmetic(precision: str, device: torch.device) -> Iterator[None]:
    """Left alone, cuDNN's convolutions and LSTMs would use tf32 even where matrix products do not."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:
        for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            yield


def emulates_bfloat16(device: torch.device) -> bool:
    """Whether it is a CPU without the instructions, where PyTorch is several times slower than in float32."""
    has = torch.cpu.get_capabilities()
    return device.type == "cpu" and not any(map(has.get, ("avx512_bf16", "amx_bf16", "bf16")))
