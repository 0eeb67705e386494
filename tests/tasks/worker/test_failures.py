import errno
import json
import signal

import pytest
import torch

from probing.errors import DimprobeError
from tasks.config import JsonFormatter
from tasks.worker.job_process import Failure, explain, was_killed_for_memory


def test_a_users_error_keeps_its_words_and_field():
    assert explain(DimprobeError("No Case.", field="attributes"), "id") == Failure(
        "No Case.", "attributes", True
    )


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (MemoryError(), "out of memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate"), "out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "out of GPU memory"),
        (OSError(errno.ENOSPC, "No space left on device"), "disk is full"),
    ],
)
def test_a_shortage_is_named(error, words):
    assert words in explain(error, "id").message


def test_a_bug_goes_to_the_log_and_not_to_the_user(caplog):
    try:
        raise KeyError("/private/place")
    except KeyError as error:
        failure = explain(error, "the-id")
    assert "internal error (KeyError)" in failure.message
    assert "/private" not in failure.message
    line = json.loads(JsonFormatter({}).format(caplog.records[0]))
    assert line["job_id"] == "the-id"
    assert "/private/place" in line["traceback"]


def test_only_a_kill_that_the_kernel_counted_is_put_down_to_memory():
    assert was_killed_for_memory(-signal.SIGKILL, 4, 5)
    assert not was_killed_for_memory(-signal.SIGKILL, 4, 4)
    assert not was_killed_for_memory(-signal.SIGSEGV, 4, 5)
