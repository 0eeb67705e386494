import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil

from tasks.worker import consumer
from tests.support.jobs import add_job
from tests.support.servers import wait_for


def test_a_job_that_the_kernel_kills_for_memory_fails_at_once(backend, monkeypatch):
    # No test may exhaust the machine's memory, so the kill is ours and only the kernel's count is faked.
    monkeypatch.setattr(consumer, "memory_kills", itertools.count().__next__)
    job = add_job(backend)
    with closing(consumer.Supervisor(backend, "a worker", {})) as worker, ThreadPoolExecutor(1) as pool:
        (runner := psutil.Process(worker._runner.process.pid)).suspend()
        looking = pool.submit(worker.look_at, job.id)
        wait_for(lambda: any(backend.scratch.iterdir()), "the job to be handed to its process")
        runner.kill()
        looking.result()
    job = backend.jobs.get(job.id)
    assert (job.state, job.attempts) == ("failed", 1)
    assert "ran out of memory, and the kernel killed it" in job.error
