"""Turning a request's `device` into a torch device."""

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
