import os
import tempfile

import pytest

from probing.errors import DimprobeError
from tasks.config import Config
from tasks.worker.consumer import run_worker, take_gpus, visible_gpus


def test_each_gpu_goes_to_one_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gpus = ["2", "MIG-a/b"]
    with take_gpus(gpus, None) as first, take_gpus(gpus, None) as second, take_gpus(gpus, None) as third:
        assert (first, second, third) == (["2"], ["MIG-a/b"], [])
        with pytest.raises(DimprobeError, match="Another worker has GPU 1"), take_gpus(gpus, 1):
            pass
    with take_gpus(gpus, 1) as freed:
        assert freed == ["MIG-a/b"]
    with pytest.raises(DimprobeError, match="GPUs 0 to 1"), take_gpus(gpus, 2):
        pass


def test_a_worker_may_hold_several(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gpus = ["0", "1", "2", "3"]
    with take_gpus(gpus, 1), take_gpus(gpus, None, 2) as pair:
        assert pair == ["0", "2"]
        with pytest.raises(DimprobeError, match="Only 1 of"), take_gpus(gpus, None, 2):
            pass
        with take_gpus(gpus, None) as last:
            assert last == ["3"]


def test_a_worker_refuses_a_gpu_whose_driver_is_too_old(tmp_path, monkeypatch):
    """A stand-in for torch answers as the real one does there: it counts the GPU, and cannot use it."""

    def install_torch(usable):
        (tmp_path / "torch.py").write_text(
            "from types import SimpleNamespace as Names\n"
            f"cuda = Names(device_count=lambda: 1, is_available=lambda: {usable})\n"
            "version = Names(cuda='13.0')\n"
        )

    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("tasks.worker.consumer.configure_logs", lambda: None)
    monkeypatch.setattr("tasks.worker.consumer.Backend", lambda _: pytest.fail("The worker started."))
    install_torch(usable=True)
    assert visible_gpus() == ["0"]
    install_torch(usable=False)
    with pytest.raises(DimprobeError, match=r"CUDA 13\.0 .* driver 580 or later"):
        run_worker(Config())


@pytest.mark.cuda
def test_the_gpus_are_those_that_torch_sees():
    import torch

    assert len(visible_gpus()) == torch.cuda.device_count()
