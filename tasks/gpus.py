"""One worker per GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from probing.errors import DimprobeError


def visible_gpus() -> list[str]:
    """The GPUs that PyTorch can use, as CUDA_VISIBLE_DEVICES would name them."""
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return []
    # In another process: the worker itself never loads torch, and a build without CUDA must count as none.
    ask = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(ask, capture_output=True, text=True, check=True).stdout.split()[-1])
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(n) for n in range(count)]


@contextmanager
def take_gpu(gpus: Sequence[str], wanted: int | None) -> Iterator[str | None]:
    """Hold the wanted GPU, or else the first that no other worker on this machine holds, if there is one."""
    if wanted is not None and not 0 <= wanted < len(gpus):
        have = f"GPUs 0 to {len(gpus) - 1}" if gpus else "no CUDA GPU"
        raise DimprobeError(f"There is no GPU {wanted}: PyTorch finds {have} on this machine.", field="gpu")
    for gpu in gpus if wanted is None else [gpus[wanted]]:
        lock = FileLock(
            Path(tempfile.gettempdir(), f"dimprobe-{os.getuid()}-gpu-{gpu.replace('/', '-')}.lock")
        )
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        try:
            yield gpu
        finally:
            lock.release()
        return
    if wanted is not None:
        raise DimprobeError(f"Another worker has GPU {wanted}. Stop it, or choose another GPU.", field="gpu")
    yield None
