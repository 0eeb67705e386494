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

# NVIDIA's on Linux, that of WSL, and AMD's.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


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
    """Compute with float32 weights in this precision.

    Left alone, cuDNN's convolutions and LSTMs would use tf32 even where matrix products do not.
    """
    import torch  # noqa: PLC0415

    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:
        for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        half = torch.float16 if precision == "float16" else torch.bfloat16
        with torch.autocast(device.type, half, enabled=precision in ("bfloat16", "float16")):
            yield


def may_have_gpu(device: str) -> bool:
    """False where there is surely none. Unlike `resolve_device`, that does not take the second of importing torch."""
    return device == "cuda" or (device == "auto" and any(map(os.path.exists, _GPU_DRIVERS)))


def precision_notes(precision: str, device: str) -> list[str]:
    """Why a precision will not be faster here. It is logged at once too, since a note comes only after the wait."""
    if precision in ("auto", "float32") or resolve_device(device).type != "cpu":
        return []
    import torch  # noqa: PLC0415

    if precision == "tf32":
        return ["A CPU has no tf32, so the model ran in float32."]
    instructions = {"bfloat16": ("avx512_bf16", "amx_bf16", "bf16"), "float16": ("avx512_fp16", "fp16_arith")}
    if any(map(torch.cpu.get_capabilities().get, instructions[precision])):
        return []
    note = (
        f"Warning: this CPU has no {precision} instructions, so the model runs several times slower than in float32. "
        "Stay with float32, unless the weights would not fit."
    )
    log.warning(note)
    return [note]


def warn_if_too_large(model: str, size: int, dtype: str, device: str) -> None:
    """Warn before weights of this many bytes are downloaded or loaded, if they will not fit."""
    import torch  # noqa: PLC0415

    if resolve_device(device).type == "cuda":
        room = sum(torch.cuda.mem_get_info(gpu)[1] for gpu in range(torch.cuda.device_count()))
    else:
        room = psutil.virtual_memory().total
    if size > room:
        remedy = "precision 'bfloat16', which halves that" if dtype == "float32" else "a smaller model"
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
