from concurrent.futures import ThreadPoolExecutor

import pytest

from probing.errors import DimprobeError
from probing.schema.probe_request import ProbeSettings
from tasks.job import KeyReusedError, LeaseLostError, NotFoundError, QueueFullError, State, WrongStateError
from tasks.planning import Filing, plan
from tests.support.jobs import add_job, add_study, claim


def test_a_key_makes_one_job_however_many_send_it(either_backend):
    with ThreadPoolExecutor(6) as pool:
        jobs = list(pool.map(lambda _: add_job(either_backend, idempotency_key="k"), range(6)))
    assert len({job.id for job in jobs}) == either_backend.jobs.queue_length() == 1
    with pytest.raises(KeyReusedError, match=jobs[0].id):
        add_job(either_backend, settings=ProbeSettings(dataset="sample", k=2), idempotency_key="k")


def test_a_full_queue_takes_nothing_new_but_answers_a_replay(either_backend):
    first = add_job(either_backend, idempotency_key="k", max_queued=1)
    with pytest.raises(QueueFullError, match="DIMPROBE_MAX_QUEUED"):
        add_job(either_backend, max_queued=1)
    assert add_job(either_backend, idempotency_key="k", max_queued=1) == first
    assert either_backend.jobs.queue_length() == 1


def test_pages_are_filtered_and_do_not_shift(either_backend):
    store = either_backend.jobs
    quoted = "it's 100%"
    jobs = [add_job(either_backend, settings=ProbeSettings(dataset=name)) for name in [quoted, "b"] * 3]
    first = store.page(dataset=quoted, limit=2)
    add_job(either_backend, settings=ProbeSettings(dataset=quoted))
    second = store.page(dataset=quoted, limit=2, after=first.next_cursor)
    assert first.jobs + second.jobs == jobs[4::-2]
    assert second.next_cursor is None

    store.cancel(jobs[1].id)
    assert [job.id for job in store.page(state=State.CANCELLED, kind="probe").jobs] == [jobs[1].id]
    assert store.page(model="no\0such").jobs == []
    with pytest.raises(DimprobeError, match="cursor"):
        store.page(after="nonsense")


@pytest.mark.parametrize("job_id", ["0" * 32, "", "\0", "../jobs.db"])
def test_an_unknown_id_is_not_found(backend, job_id):
    with pytest.raises(NotFoundError):
        backend.jobs.get(job_id)


def test_cancelling_stops_claims_and_writes_but_undoes_no_success(either_backend):
    store, leases = either_backend.jobs, either_backend.leases
    queued, running, finished = (add_job(either_backend) for _ in range(3))
    lease = claim(either_backend, running)
    leases.succeed(claim(either_backend, finished), "{}")

    for job in (queued, running, running):
        assert store.cancel(job.id).state == State.CANCELLED
    assert leases.claim(queued.id, "late") is None
    with pytest.raises(LeaseLostError):
        leases.succeed(lease, "{}")
    with pytest.raises(WrongStateError, match="no results"):
        store.outcome(running.id)
    assert len(either_backend.outbox.events(running.id)) == 1
    with pytest.raises(WrongStateError, match="already succeeded"):
        store.cancel(finished.id)


def test_a_study_waits_for_its_members_and_counts_them(either_backend):
    store, leases = either_backend.jobs, either_backend.leases
    study, members = add_study(either_backend)

    def seen():
        leases.follow_members()
        job = store.get(study.id)
        return job.state, job.done, job.ready

    assert seen() == (State.QUEUED, 0, False)
    first = claim(either_backend, members[0])
    assert seen() == (State.RUNNING, 0, False)
    leases.succeed(first, "{}")
    leases.fail(claim(either_backend, members[1]), "no")
    assert seen() == (State.RUNNING, 2, False)
    assert leases.claim(study.id, "early") is None
    store.cancel(members[2].id)
    assert seen() == (State.RUNNING, 3, True)
    assert store.member_counts(study.id) == {State.SUCCEEDED: 1, State.FAILED: 1, State.CANCELLED: 1}
    assert leases.claim(study.id, "a worker") is not None


def test_a_cancelled_study_retries_only_what_did_not_succeed(either_backend):
    store, leases = either_backend.jobs, either_backend.leases
    study, members = add_study(either_backend)
    leases.succeed(claim(either_backend, members[0]), '{"kept": true}')
    claim(either_backend, members[1])
    with pytest.raises(WrongStateError, match="still"):
        store.retry(study.id)

    store.cancel(study.id)
    assert store.member_counts(study.id) == {State.SUCCEEDED: 1, State.CANCELLED: 2}
    with pytest.raises(WrongStateError, match="Retry the study"):
        store.retry(members[1].id)

    assert not store.retry(study.id).ready
    assert [(job.state, job.attempts) for job in store.members(study.id)] == [
        (State.SUCCEEDED, 1),
        (State.QUEUED, 0),
        (State.QUEUED, 0),
    ]
    assert store.outcome(members[0].id) == '{"kept": true}'


def test_only_an_unsuccessful_job_can_be_retried(either_backend):
    store, leases = either_backend.jobs, either_backend.leases
    job = add_job(either_backend)
    leases.fail(claim(either_backend, job), "a NUL \0 and a lone surrogate \udc80", "dataset")
    assert store.get(job.id).error == r"a NUL \0 and a lone surrogate \udc80"

    assert store.retry(job.id) == job
    leases.succeed(claim(either_backend, job), "{}")
    with pytest.raises(WrongStateError, match="nothing to retry"):
        store.retry(job.id)
    assert (store.get(job.id).state, store.outcome(job.id)) == (State.SUCCEEDED, "{}")


def test_jobs_are_found_by_their_tags_and_removed_with_their_members(either_backend):
    jobs, (study, members) = either_backend.jobs, add_study(either_backend)
    request, _ = plan(
        "probe", ProbeSettings(dataset="sample"), 60, lambda named: named.text, Filing(tags={"a.b": "é'1"})
    )
    tagged = jobs.add(request, reserve=either_backend.artifacts.reserve)
    assert (jobs.page(tags={"a.b": "é'1"}).jobs, jobs.page(tags={"a": "é'1"}).jobs) == ([tagged], [])
    with pytest.raises(WrongStateError):
        jobs.remove(study.id)
    either_backend.leases.succeed(claim(either_backend, members[0]), "{}")
    jobs.remove(jobs.cancel(study.id).id)
    assert jobs.page().jobs == [tagged]
    assert set(either_backend.outbox.due_erasures(10)) == {job.id for job in (study, *members)}
