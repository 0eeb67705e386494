import sqlite3
from contextlib import closing
from queue import Empty

import pytest

from probing.schema.probe_request import ProbeSettings
from service.api.app import check_all
from tasks.queue.broker import BrokerDownError, make_celery
from tests.support.jobs import add_study, make_backend
from tests.support.servers import Redis, free_port


@pytest.fixture(params=["sqlite", "redis"])
def brokered(request, tmp_path):
    if request.param == "sqlite":
        with closing(make_backend(tmp_path)) as backend:
            yield backend
    else:
        with (
            Redis(tmp_path) as redis,
            closing(make_backend(tmp_path, DIMPROBE_BROKER_URL=redis.url)) as backend,
        ):
            yield backend


def take(backend, queue, most=100):
    """Take messages as a worker would, and return their job ids."""
    job_ids = []
    with make_celery(backend.config).connection() as connection, connection.SimpleQueue(queue) as messages:
        while len(job_ids) < most:
            try:
                message = messages.get_nowait()
            except Empty:
                break
            message.ack()
            job_ids += message.payload[0]
    return job_ids


def submit(backend, **fields):
    return backend.submit("probe", ProbeSettings(dataset="sample", **fields)).id


def test_only_lost_messages_are_sent_again(brokered):
    jobs = [submit(brokered) for _ in range(4)]
    assert brokered.dispatcher.send_missing(grace=-1) == 0

    assert take(brokered, "cpu", most=2) == jobs[:2]
    brokered.leases.claim(jobs[0], "a worker")
    assert brokered.dispatcher.send_missing(grace=60) == 0
    assert brokered.dispatcher.send_missing(grace=-1) == 1
    assert take(brokered, "cpu") == [jobs[2], jobs[3], jobs[1]]
    assert brokered.jobs.get(jobs[1]).attempts == 0


def test_a_job_that_prefers_a_gpu_waits_for_one_only_while_there_is_one(brokered):
    brokered.roster.sign_in("with a GPU", ["gpu", "cpu"])
    prefers = submit(brokered)
    needs = submit(brokered, device="cuda")
    static = submit(brokered, model="fasttext:lt")
    assert take(brokered, "cpu") == [static]
    brokered.leases.claim(static, "a worker")

    brokered.roster.sign_out("with a GPU")
    brokered.dispatcher.send_missing(grace=-1)
    assert take(brokered, "cpu") == [prefers]
    assert take(brokered, "gpu") == [prefers, needs]


def test_delivered_messages_leave_the_sqlite_queue(backend):
    jobs = [submit(backend) for _ in range(3)]
    assert take(backend, "cpu", most=2) == jobs[:2]
    with closing(sqlite3.connect(backend.config.home / "broker.db")) as database:
        assert database.execute("SELECT count(*) FROM kombu_message").fetchone() == (1,)


def test_a_job_that_no_worker_can_take_says_so(backend):
    def reason(job_id):
        return backend.waiting_reason(backend.jobs.get(job_id))

    anywhere, on_gpu, on_cpu = submit(backend), submit(backend, device="cuda"), submit(backend, device="cpu")
    study, _ = add_study(backend)
    assert "No worker is running" in reason(anywhere)
    assert "No worker is running" in reason(study.id)

    backend.roster.sign_in("one", ["cpu"])
    assert [reason(anywhere), reason(on_cpu), reason(study.id)] == [None] * 3
    assert "gpu queue" in reason(on_gpu)

    backend.roster.sign_in("one", ["gpu"])
    assert [reason(anywhere), reason(on_gpu)] == [None] * 2
    assert "cpu queue" in reason(on_cpu)


def test_jobs_are_accepted_while_readiness_names_what_is_down(tmp_path):
    down = {
        "DIMPROBE_BROKER_URL": f"redis://127.0.0.1:{free_port()}/0",
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}",
    }
    with closing(make_backend(tmp_path, **down)) as backend:
        assert backend.jobs.get(submit(backend)).state == "queued"
        down = [name for name, (ok, _) in check_all(backend).items() if not ok]
        assert down == ["broker", "mlflow", "workers"]
        with pytest.raises(BrokerDownError):
            backend.dispatcher.send_missing(grace=0)
