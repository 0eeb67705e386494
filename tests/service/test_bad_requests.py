import pytest

from tests.support.api import assert_problem

JSON = {"content_type": "application/json"}


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"dataset": ""}, "dataset", "at least 1 character"),
        ({"dataset": "a\0b"}, "dataset", "control characters"),
        ({"dataset": "\ud800"}, "dataset", "unicode"),
        ({"dataset": "upload-" + "0" * 32}, "dataset", "no upload"),
        ({"k": 0}, "k", "greater than or equal to 1"),
        ({"k": "5"}, "k", "integer"),
        ({"k": True}, "k", "integer"),
        ({"estimator": "best"}, "estimator", "'blend'"),
        ({"layers": [-1]}, "layers", "'last' or 'all'"),
        ({"atributes": ["Case"]}, "atributes", "did you mean attributes"),
        ({"preset": "paper", "prior_strength": 5}, "prior_strength", "map"),
        ({"min_confidence": float("nan")}, "min_confidence", "finite"),
        ({"model": "fasttext:../x"}, "model", "fasttext:lt"),
    ],
)
def test_a_wrong_field_is_named_with_what_it_may_be(idle_app, change, field, words):
    assert_problem(idle_app.post("/probes", {"dataset": "sample", **change}), 422, words, field=field)


@pytest.mark.parametrize(
    ("body", "status", "field", "words"),
    [
        (b"", 400, None, "not valid JSON"),
        (b'{"dataset": ', 400, None, "line 1 column 13"),
        (b'{"dataset": "\xff"}', 400, None, "not valid JSON"),
        (b"[]", 422, None, "dictionary"),
        (b"{}", 422, "dataset", "required"),
        (b'{"dataset": "sample", "k": 1, "k": 2}', 422, "k", "twice"),
        (b"[" * 16 + b"]" * 16, 422, None, "dictionary"),
        (b"[" * 17 + b"]" * 17, 422, None, "more than 16 levels"),
        (b"[" * 200_000, 422, None, "more than 16 levels"),
        (b" " * 1_000_001, 413, None, "1,000,000 bytes"),
        (b" " * 2_000_000, 413, None, "1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_body_that_cannot_be_a_request(idle_app, body, status, field, words):
    assert_problem(idle_app.post("/probes", data=body, **JSON), status, words, field=field)


def test_a_form_is_told_to_be_json(idle_app):
    response = idle_app.post("/probes", data={"dataset": "sample"})
    assert_problem(response, 415, "application/json", field="Content-Type")


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("limit=0", "limit"),
        ("limit=201", "limit"),
        ("state=done", "state"),
        ("stat=failed", "stat"),
        ("cursor=x", "cursor"),
    ],
)
def test_a_wrong_list_parameter(idle_app, query, field):
    assert_problem(idle_app.get(f"/probes?{query}"), 422, field=field)


def test_unknown_routes_and_methods_are_problem_documents_too(idle_app):
    assert_problem(idle_app.get("/nothing"), 404)
    assert_problem(idle_app.get("/probes/nothing"), 404, "no job 'nothing'")
    response = idle_app.http.delete("/api/v1/probes")
    assert_problem(response, 405)
    assert {"GET", "POST"} <= set(response.allow)


def test_a_time_limit_cannot_pass_the_servers(make_app):
    app = make_app(DIMPROBE_TIME_LIMIT="60")
    assert_problem(app.post("/probes?time_limit=61", {"dataset": "sample"}), 422, "60", field="time_limit")
    accepted = app.post("/probes?time_limit=5", {"dataset": "sample"})
    assert app.backend.jobs.get(accepted.json["id"]).time_limit == 5


def test_a_full_queue_says_when_to_come_back(make_app):
    app = make_app(DIMPROBE_MAX_QUEUED="1")
    first = app.submit()
    response = app.post("/probes", {"dataset": "sample"})
    assert_problem(response, 429, "DIMPROBE_MAX_QUEUED")
    assert int(response.headers["Retry-After"]) > 0
    app.post(f"/probes/{first}/cancel")
    second = app.submit()
    assert_problem(app.post(f"/probes/{first}/retry"), 429, "DIMPROBE_MAX_QUEUED")
    assert app.backend.jobs.get(first).state == "cancelled"
    app.post(f"/probes/{second}/cancel")
    assert app.post(f"/probes/{first}/retry").status_code == 202


def test_a_broken_job_table_is_a_503_and_shows_in_readyz(app):
    with app.backend.engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE jobs RENAME TO elsewhere")
    assert_problem(app.get("/probes"), 503, "database")
    assert "database" in app.http.get("/readyz").json["down"]
    assert app.http.get("/healthz").status_code == 200
