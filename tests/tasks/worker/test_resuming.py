"""A probe that is stopped midway keeps its finished layers."""

import numpy as np
import pytest

from probing.checks import rounds
from tasks.worker import workspace
from tests.support.api import App
from tests.support.stack import tiny_request


@pytest.mark.parametrize("vectors_change", [False, True])
def test_a_new_attempt_does_only_the_rest_unless_an_input_has_changed(tmp_path, monkeypatch, vectors_change):
    app = App(tmp_path)
    request = tiny_request(app.data) | {"layers": "all"}
    vectors = np.load(request["model"])
    layers = np.stack([np.roll(vectors, shift, axis=1) for shift in range(3)])
    np.save(request["model"], layers)
    job_id, select, selections = app.submit(**request), rounds.select, []

    def stopping_at_the_third(*arguments):
        selections.append(arguments)
        if len(selections) == 3:
            raise KeyboardInterrupt
        return select(*arguments)

    monkeypatch.setattr(workspace, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(workspace, "_WORK_PER_CHECKPOINT", 0)
    monkeypatch.setattr(rounds, "select", stopping_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        app.run(job_id)
    app.backend.cancel(job_id)
    app.backend.retry(job_id)
    if vectors_change:
        np.save(request["model"], layers[::-1])
    app.run(job_id)
    assert len(selections) - 3 == (3 if vectors_change else 1)

    unbroken = app.run(app.submit(**request))
    resumed, whole = (
        app.get(f"/probes/{each}/results").text.replace(each, "") for each in (job_id, unbroken)
    )
    assert resumed == whole
    resumed, whole = (app.get(f"/probes/{each}/artifacts").json["items"] for each in (job_id, unbroken))
    assert resumed == whole
    app.backend.close()
