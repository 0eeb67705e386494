"""Choosing a device, its arithmetic, and threads that do not spin."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np  # noqa: F401 (loads its BLAS)
import psutil
from threadpoolctl import ThreadpoolController, threadpool_info

from probing.errors import DimprobeError

if TYPE_CHECKING:
    import torch


log = logging.getLogger(__name__)

_SLOW_BFLOAT16 = (
    "Warning: this CPU has no bfloat16 instructions, so the model runs several times slower than in float32. "
    "Stay with float32, unless the weights would not fit."
)
# About 4,000 words. With less, loading the model takes most of the time.
_WORTH_ADVICE = 20_000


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
    """Warn if this CPU lacks bfloat16 instructions.

    It is logged at once, since a note would come only after the wait.
    """
    import torch  # noqa: PLC0415

    has = torch.cpu.get_capabilities()
    if resolve_device(device).type != "cpu" or any(map(has.get, ("avx512_bf16", "amx_bf16", "bf16"))):
        return []
    log.warning(_SLOW_BFLOAT16)
    return [_SLOW_BFLOAT16]


def suggest_bfloat16(device: str, characters: int) -> None:
    """Suggest bfloat16 before a long pass in float32, if the hardware has matrix units for it."""
    import torch  # noqa: PLC0415

    if resolve_device(device).type == "cuda":
        unit = "GPU" if torch.cuda.is_bf16_supported(including_emulation=False) else None
    else:
        unit = "CPU" if torch.cpu.get_capabilities().get("amx_bf16") else None
    if unit and characters >= _WORTH_ADVICE:
        log.warning(
            "This %s has matrix units for bfloat16, so weights_type 'bfloat16' would be much faster than float32. "
            "It can change which dimensions are selected.",
            unit,
        )


def warn_if_too_large(model: str, size: int, dtype: str, device: str) -> None:
    """Warn before weights of this many bytes are downloaded or loaded, if they will not fit."""
    import torch  # noqa: PLC0415

    if resolve_device(device).type == "cuda":
        room = sum(torch.cuda.mem_get_info(gpu)[1] for gpu in range(torch.cuda.device_count()))
    else:
        room = psutil.virtual_memory().total
    if size > room:
        remedy = "weights_type 'bfloat16', which halves that" if dtype == "float32" else "a smaller model"
        log.warning(
            "Warning: %s takes %.1f GB in %s, and there is room for %.1f GB. Use %s, or lower layers.",
            *(model, size / 1e9, dtype, room / 1e9, remedy),
        )


Item = TypeVar("Item")
Returned = TypeVar("Returned")
blas = cache(lambda: ThreadpoolController().select(user_api="blas"))
# Read now, since the work itself holds BLAS to one thread. It follows OMP_NUM_THREADS.
THREADS = min((pool["num_threads"] for pool in threadpool_info()), default=os.cpu_count() or 1)


def in_threads(work: Callable[[Item], Returned], items: Sequence[Item]) -> Iterator[Returned]:
    """`map`, on as many threads as BLAS would use."""
    threads = min(THREADS, len(items))
    if threads <= 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as executor:
        yield from executor.map(work, items)


def chunks(rows: int, cells_per_row: float, cells: int = 2**18) -> list[slice]:
    """Runs of rows with about this many cells each: by default, what stays in a core's cache."""
    length = max(16, int(cells / max(cells_per_row, 1)))
    return [slice(start, start + length) for start in range(0, rows, length)]
