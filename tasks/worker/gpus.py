"""Which of this machine's GPUs work, and which of them a worker gets."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from probing.errors import DimprobeError

# Counting goes through NVML, and succeeds even where CUDA cannot start.
_CODE = "import torch; print(torch.cuda.device_count(), torch.cuda.is_available(), torch.version.cuda)"
_QUESTION = [sys.executable, "-P", "-c", _CODE]
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}


def visible_gpus() -> list[str]:
    """The GPUs that PyTorch can use, as CUDA_VISIBLE_DEVICES would name them."""
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return []
    # In another process: the worker itself never loads torch, and a build without CUDA must count as none.
    answer = subprocess.run(_QUESTION, capture_output=True, text=True, check=True).stdout
    found, usable, cuda = answer.split()[-3:]
    if (count := int(found)) and usable != "True":
        driver = _OLDEST_DRIVER.get(cuda.partition(".")[0])
        raise DimprobeError(
            f"This machine has a GPU, but PyTorch cannot start CUDA {cuda} on it. That needs "
            f"{f'NVIDIA driver {driver} or later' if driver else 'a recent NVIDIA driver'}; nvidia-smi shows "
            "yours. Upgrade the driver, install a PyTorch built for an older CUDA, or work on the CPU with "
            "`dimprobe worker --queue cpu`."
        )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(n) for n in range(count)]


@contextmanager
def take_gpus(gpus: Sequence[str], first: int | None, count: int = 1) -> Iterator[list[str]]:
    """Hold `count` GPUs from `first` on, or else any that no other worker on this machine holds, if there are some."""
    if first is not None and first + count > len(gpus):
        have = f"GPUs 0 to {len(gpus) - 1}" if gpus else "no CUDA GPU"
        raise DimprobeError(
            f"There is no GPU {first + count - 1}: PyTorch finds {have} on this machine.", field="gpu"
        )
    taken: list[str] = []
    with ExitStack() as locks:
        for gpu in gpus if first is None else gpus[first : first + count]:
            lock = Path(tempfile.gettempdir(), f"dimprobe-{os.getuid()}-gpu-{gpu.replace('/', '-')}.lock")
            try:
                locks.enter_context(FileLock(lock).acquire(blocking=False))
            except Timeout:
                if first is not None:
                    held = f"Another worker has GPU {gpus.index(gpu)}. Stop it, or choose another GPU."
                    raise DimprobeError(held, field="gpu") from None
                continue
            taken.append(gpu)
            if len(taken) == count:
                break
        if count > max(len(taken), 1):
            raise DimprobeError(
                f"Only {len(taken)} of this machine's GPUs are free. Ask for fewer, or stop a worker.",
                field="gpus",
            )
        yield taken
