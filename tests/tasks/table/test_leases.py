from concurrent.futures import ThreadPoolExecutor

import pytest

from tasks.job import LeaseLostError, State
from tasks.table.job_store import Position
from tasks.table.outbox import Logged
from tests.support.jobs import add_job, claim, claim_and_vanish


def test_one_of_many_claims_wins(either_backend):
    job = add_job(either_backend)
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda number: either_backend.leases.claim(job.id, f"w{number}"), range(8)))
    (winner,) = filter(None, claims)
    assert either_backend.jobs.get(job.id) == winner[0]
    assert (winner[0].state, winner[0].attempts) == (State.RUNNING, 1)


def test_a_renewed_lease_is_left_alone(either_backend):
    job = add_job(either_backend)
    either_backend.leases.renew(claim_and_vanish(either_backend, job), Position("embedding", 3, 7))
    assert (either_backend.leases.overdue(), either_backend.leases.expire(job.id)) == (set(), False)
    job = either_backend.jobs.get(job.id)
    assert (job.state, job.stage, job.done, job.total) == (State.RUNNING, "embedding", 3, 7)


def test_a_worker_given_up_for_dead_can_write_nothing(either_backend):
    leases, job = either_backend.leases, add_job(either_backend)
    stale = claim_and_vanish(either_backend, job)
    assert leases.expire(job.id)
    fresh = claim(either_backend, job)

    for write in (
        lambda: leases.renew(stale),
        lambda: leases.save_snapshot(stale, "stale"),
        lambda: leases.succeed(stale, '"stale"'),
        lambda: leases.fail(stale, "stale"),
        lambda: leases.hand_back(stale),
    ):
        with pytest.raises(LeaseLostError):
            write()
    leases.lose(stale, "stale")
    leases.succeed(fresh, '"fresh"')
    assert either_backend.jobs.outcome(job.id) == '"fresh"'
    assert [event.ending for event in either_backend.outbox.events(job.id)] == ["lost", "succeeded"]


def test_only_lost_leases_count_toward_the_three_attempts(either_backend):
    leases, job = either_backend.leases, add_job(either_backend)
    states = []
    for _ in range(3):
        leases.hand_back(claim(either_backend, job))
        leases.hand_back(claim(either_backend, job))
        claim_and_vanish(either_backend, job)
        # Two sweepers at once.
        with ThreadPoolExecutor(2) as pool:
            assert sorted(pool.map(leases.expire, [job.id] * 2)) == [False, True]
        states.append(either_backend.jobs.get(job.id).state)
    assert states == [State.QUEUED, State.QUEUED, State.FAILED]
    assert "after 3 attempts" in either_backend.jobs.get(job.id).error
    events = either_backend.outbox.events(job.id)
    assert [(event.attempt, event.ending) for event in events] == [(1, "lost"), (2, "lost"), (3, "failed")]


def test_a_job_is_logged_only_once_its_last_event_is(either_backend):
    outbox, job = either_backend.outbox, add_job(either_backend)
    either_backend.leases.lose(claim(either_backend, job), "died")
    either_backend.leases.succeed(claim(either_backend, job), '"before"')
    lease = outbox.claim(job.id)
    assert (outbox.claim(job.id), outbox.due()) == (None, [])

    lost, succeeded = outbox.events(job.id)
    outbox.complete(lease, lost, Logged("1", "killed-run"))
    assert either_backend.jobs.get(job.id).tracking == "pending"
    outbox.complete(lease, succeeded, Logged("1", "finished-run", '"after"'))
    job = either_backend.jobs.get(job.id)
    assert (job.tracking, job.mlflow_link("http://ui/")) == (
        "logged",
        "http://ui/#/experiments/1/runs/finished-run?workflowType=machine_learning",
    )
    assert (either_backend.jobs.outcome(job.id), outbox.backlog()) == ('"after"', (0, None))
