"""Leases as a state machine: workers, the sweeper and a user act on one job in any order."""

import json
from contextlib import closing, nullcontext

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tasks.job import MAX_ATTEMPTS, LeaseLostError, State, WrongStateError
from tasks.table.job_store import LeaseStore
from tests.support.jobs import add_job, make_backend

# How many claims ago a lease was granted. The newest is the only one that can still hold.
AGE = st.sampled_from([0, 0, 1, 2])
once_claimed = precondition(lambda machine: machine.granted)


class OneJob(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.leases, self.id = backend, backend.leases, add_job(backend).id
        self.granted, self.endings = [], []
        self.state, self.attempts, self.snapshot, self.outcome = State.QUEUED, 0, None, None
        self.holder, self.overdue = None, False

    def lease(self, age):
        return self.granted[max(-1 - age, -len(self.granted))]

    def write(self, age, action):
        """Whether the write counted, which it must exactly when its lease is the holder's."""
        holds = self.lease(age) == self.holder
        with nullcontext() if holds else pytest.raises(LeaseLostError):
            action(self.lease(age))
        return holds

    def release(self, state, ending=None):
        self.state, self.holder, self.overdue = state, None, False
        self.endings += [ending or state] if ending or state.is_final else []

    def die(self):
        self.release(State.QUEUED, "lost") if self.attempts < MAX_ATTEMPTS else self.release(State.FAILED)

    @rule(runs_out=st.booleans())
    def claim(self, runs_out):
        # A lease of negative length has run out when it is granted, so no test waits.
        claimed = LeaseStore(self.backend.engine, -1 if runs_out else 3600).claim(self.id, "a worker")
        assert bool(claimed) == (self.state == State.QUEUED)
        if claimed:
            self.granted.append(claimed[1])
            self.state, self.holder, self.overdue = State.RUNNING, claimed[1], runs_out
            self.attempts += 1

    @once_claimed
    @rule(age=AGE)
    def renew(self, age):
        if self.write(age, self.leases.renew):
            self.overdue = False

    @once_claimed
    @rule(age=AGE, name=st.sampled_from("ab"))
    def save(self, age, name):
        if self.write(age, lambda lease: self.leases.save_snapshot(lease, name)):
            self.snapshot, self.overdue = name, False

    @once_claimed
    @rule(age=AGE)
    def succeed(self, age):
        if self.write(age, lambda lease: self.leases.succeed(lease, json.dumps({"by": lease.token}))):
            self.outcome = json.dumps({"by": self.holder.token})
            self.release(State.SUCCEEDED)

    @once_claimed
    @rule(age=AGE)
    def fail(self, age):
        if self.write(age, lambda lease: self.leases.fail(lease, "It broke.")):
            self.release(State.FAILED)

    @once_claimed
    @rule(age=AGE)
    def hand_back(self, age):
        if self.write(age, self.leases.hand_back):
            self.attempts -= 1
            self.release(State.QUEUED)

    @once_claimed
    @rule(age=AGE)
    def lose_and_claim_again(self, age):
        self.leases.lose(self.lease(age), "It died.")
        if self.lease(age) == self.holder:
            self.die()
        self.claim(runs_out=True)

    @rule()
    def sweep(self):
        assert self.leases.expire(self.id) == self.overdue
        if self.overdue:
            self.die()

    @once_claimed
    @rule()
    def cancel(self):
        too_late = self.state in (State.SUCCEEDED, State.FAILED)
        with pytest.raises(WrongStateError) if too_late else nullcontext():
            self.backend.jobs.cancel(self.id)
        if not self.state.is_final:
            self.release(State.CANCELLED)

    @rule()
    def retry(self):
        allowed = self.state in (State.FAILED, State.CANCELLED)
        with nullcontext() if allowed else pytest.raises(WrongStateError):
            self.backend.jobs.retry(self.id)
        if allowed:
            self.state, self.attempts = State.QUEUED, 0

    @invariant()
    def the_table_agrees(self):
        job = self.backend.jobs.get(self.id)
        assert (job.state, job.attempts, job.snapshot) == (self.state, self.attempts, self.snapshot)
        assert (job.ready, job.id in self.leases.overdue()) == (self.state == State.QUEUED, self.overdue)
        with nullcontext() if self.outcome else pytest.raises(WrongStateError):
            assert self.backend.jobs.outcome(self.id) == self.outcome

    @invariant()
    def mlflow_is_told_of_each_ending_once(self):
        told = [event.ending for event in self.backend.outbox.events(self.id)]
        assert [ending for ending in told if ending != State.RUNNING] == self.endings


def test_only_the_holder_of_a_lease_changes_a_job(tmp_path):
    quick = settings(max_examples=40, stateful_step_count=25, derandomize=True, deadline=None, database=None)
    with closing(make_backend(tmp_path)) as backend:
        run_state_machine_as_test(lambda: OneJob(backend), settings=quick)
