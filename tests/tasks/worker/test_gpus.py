import tempfile

import pytest

from probing.errors import DimprobeError
from tasks.worker.consumer import take_gpus, visible_gpus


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


@pytest.mark.cuda
def test_the_gpus_are_those_that_torch_sees():
    import torch

    assert len(visible_gpus()) == torch.cuda.device_count()
