"""Where torch computes, and in what arithmetic. Only a call loads it, since an answer from the cache needs none."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from probing.errors import DimprobeError

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_SLOW_BFLOAT16 = (
    "Warning: this CPU has no bfloat16 instructions, so the model runs several times slower than in float32. "
    "Stay with float32, unless the weights would not fit."
)


def resolve_device(name: str) -> "torch.device":
    """`auto` is CUDA where there is a GPU, and the CPU elsewhere."""
    import torch  # noqa: PLC0415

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
def arithmetic(precision: str, device: "torch.device") -> Iterator[None]:
    """Left alone, cuDNN's convolutions and LSTMs would use tf32 even where matrix products do not."""
    import torch  # noqa: PLC0415

    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:
        for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            yield


def warn_of_slow_bfloat16(device: str) -> list[str]:
    """On a CPU without the instructions. It is logged at once, since as a note it comes only after the wait."""
    import torch  # noqa: PLC0415

    has = torch.cpu.get_capabilities()
    if resolve_device(device).type != "cpu" or any(map(has.get, ("avx512_bf16", "amx_bf16", "bf16"))):
        return []
    log.warning(_SLOW_BFLOAT16)
    return [_SLOW_BFLOAT16]
