from tasks.queue.sweeper import Sweeper
from tests.support.jobs import add_job, claim_and_vanish


def test_a_worker_that_was_only_asleep_gets_one_sweep_to_renew(backend):
    sweeper, asleep, dead = Sweeper(backend), add_job(backend), add_job(backend)
    lease = claim_and_vanish(backend, asleep)
    claim_and_vanish(backend, dead)
    sweeper.sweep()
    backend.leases.renew(lease)
    sweeper.sweep()
    asleep, dead = backend.jobs.get(asleep.id), backend.jobs.get(dead.id)
    assert (asleep.state, dead.state, dead.queue) == ("running", "queued", "cpu")
