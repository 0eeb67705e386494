"""Every field that can name a path, through the API."""

import pytest

from tests.support.api import assert_problem, serving
from tests.support.stack import tiny_request

PLACES = {
    "dataset": ("/probes", lambda path: {"dataset": path}),
    "dev_file": ("/probes", lambda path: {"dataset": "sample", "dev_file": path}),
    "test_file": ("/probes", lambda path: {"dataset": "sample", "test_file": path}),
    "model": ("/probes", lambda path: {"dataset": "sample", "model": path}),
    "model as a tagger": ("/probes", lambda path: {"dataset": "sample", "model": f"tagger:{path}"}),
    "labels_from": ("/probes", lambda path: {"dataset": "sample", "labels_from": path}),
    "datasets": ("/studies", lambda path: {"datasets": ["sample", path]}),
    "datasets by dev file": (
        "/studies",
        lambda path: {"datasets": [{"dataset": "sample", "dev_file": path}]},
    ),
    "model of a study": ("/studies", lambda path: {"datasets": ["sample"], "models": [path]}),
    "model as a pattern": (
        "/studies",
        lambda path: {"datasets": ["sample"], "models": [path + "/{language}.vec"]},
    ),
    "labels_from in a study": ("/studies", lambda path: {"datasets": ["sample"], "labels_from": path}),
    "target": ("/taggers", lambda path: {"target": path}),
    "source": ("/taggers", lambda path: {"target": "sample", "source": path}),
    "encoder": ("/taggers", lambda path: {"target": "sample", "encoder": path}),
    "tagger to score": ("/taggers/evaluations", lambda path: {"tagger": path, "dataset": "sample"}),
    "dataset to score on": ("/taggers/evaluations", lambda path: {"tagger": "inside", "dataset": path}),
    "tagger to tag with": ("/taggers/taggings", lambda path: {"tagger": path, "file": "inside"}),
    "file": ("/taggers/taggings", lambda path: {"tagger": "inside", "file": path}),
    "ud_folder": ("/studies", lambda path: {"datasets": ["UD_Turkish-IMST"], "ud_folder": path}),
}


@pytest.fixture(params=PLACES)
def refusal_of(request, idle_app):
    route, make_request = PLACES[request.param]

    def refusal(path, words):
        response = idle_app.post(route, make_request(str(path)))
        assert_problem(response, 422, words, field=request.param.split()[0])
        return response.json["detail"].replace(str(path), "PATH")

    return refusal


def test_outside_paths_are_refused_alike_whether_or_not_they_exist(refusal_of, idle_app, tmp_path):
    (tmp_path / "present").mkdir()
    (idle_app.data / tmp_path.name).symlink_to(tmp_path)
    by_dots = idle_app.data / ".." / ".." / tmp_path.name
    for start in (tmp_path, by_dots, idle_app.data / tmp_path.name):
        assert refusal_of(start / "present", "DIMPROBE_DATA_DIRS") == refusal_of(start / "absent", "outside")


def test_a_folder_whose_name_merely_begins_alike_is_outside(refusal_of, idle_app):
    refusal_of(f"{idle_app.data}-private/x", "outside")


def test_a_url_is_refused_and_not_fetched(refusal_of):
    fetched = []
    with serving(lambda environ, respond: fetched.append(environ)) as url:
        refusal_of(f"{url}/treebank.conllu", "URL")
    assert fetched == []


def test_a_link_inside_a_named_folder_cannot_lead_out(app, tmp_path):
    request = tiny_request(app.data)
    assert app.post("/probes", request).status_code == 202
    dev = app.data / "tiny/en-ud-dev.conllu"
    dev.symlink_to(dev.rename(tmp_path / "private.conllu"))
    assert_problem(app.post("/probes", request), 422, "is a link", field="dataset")
    assert_problem(
        app.post("/studies", {"datasets": [request["dataset"]]}), 422, "is a link", field="datasets"
    )


def test_with_no_data_folders_no_path_is_accepted(make_app):
    app = make_app(DIMPROBE_DATA_DIRS="")
    assert_problem(app.post("/probes", tiny_request(app.data)), 422, "reads no paths", field="dataset")
    app.submit(dataset="sample")


def test_the_list_of_allowed_models_holds_for_every_kind_of_job(make_app):
    app = make_app(DIMPROBE_ALLOWED_MODELS="lab/*, fasttext:en")
    app.submit(dataset="sample", model="lab/small")
    app.submit("/studies", datasets=["sample"], models=["fasttext:{language}"])
    for route, request in (
        ("/probes", {"dataset": "sample"}),
        ("/probes", {"dataset": "sample", "model": "other/lab"}),
        ("/studies", {"datasets": ["sample"], "models": ["lab/small", "other/large"]}),
    ):
        assert_problem(app.post(route, request), 422, "lab/*, fasttext:en", field="model")
    assert_problem(app.post("/taggers", {"target": "sample", "encoder": "other/lab"}), 422, field="encoder")
