import tempfile

import pytest

from probing.errors import DimprobeError
from tasks.worker.consumer import take_gpu, visible_gpus


def test_each_gpu_goes_to_one_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gpus = ["2", "MIG-a/b"]
    with take_gpu(gpus, None) as first, take_gpu(gpus, None) as second, take_gpu(gpus, None) as third:
        assert (first, second, third) == ("2", "MIG-a/b", None)
        with pytest.raises(DimprobeError, match="Another worker has GPU 1"), take_gpu(gpus, 1):
            pass
    with take_gpu(gpus, 1) as freed:
        assert freed == "MIG-a/b"
    with pytest.raises(DimprobeError, match="GPUs 0 to 1"), take_gpu(gpus, 2):
        pass


@pytest.mark.cuda
def test_the_gpus_are_those_that_torch_sees():
    import torch

    assert len(visible_gpus()) == torch.cuda.device_count()
