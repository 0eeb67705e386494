import pytest

from probing.data.languages import PAPER_LANGUAGES
from probing.errors import DimprobeError
from probing.schema.fields import parse_settings
from probing.schema.probe_request import MBERT, ProbeSettings
from probing.studies.plan import plan_study
from probing.studies.request import StudySettings, load_study, named_study


def study(**request):
    return parse_settings(StudySettings, {"datasets": ["sample"], **request})


def test_members_are_every_combination_and_share_the_other_fields():
    settings = study(
        datasets=["sample", "UD_Turkish-IMST"],
        models=["org/bert", "fasttext:{language}"],
        estimators=["map", "blend"],
        layers=[4, 8],
        k=7,
    )
    once = [
        ("sample", "org/bert", [4, 8]),
        ("UD_Turkish-IMST", "org/bert", [4, 8]),
        ("sample", "fasttext:en", "last"),
        ("UD_Turkish-IMST", "fasttext:tr", "last"),
    ]
    members = settings.members()
    assert [(each.dataset, each.model, each.layers) for each in members] == once * 2
    assert [each.estimator for each in members] == ["map"] * 4 + ["blend"] * 4
    assert {(each.k, each.missing_attributes) for each in members} == {(7, "skip")}
    assert plan_study(settings).embeddings == 4


def test_checks_that_need_a_transformer_do_not_fail_the_other_models():
    checks = {"controls": ["untrained", "random_labels"], "revision": "main"}
    bert, *others = study(models=["org/bert", "fasttext:en", "mine.npy"], **checks).members()
    assert bert.model_dump(include=set(checks)) == checks
    assert [(each.controls, each.revision) for each in others] == [(["random_labels"], None)] * 2


def test_a_study_of_one_probe_has_a_probes_defaults():
    (member,) = study().members()
    assert (
        member.model_dump()
        == ProbeSettings(dataset="sample", missing_attributes="skip", cards=False).model_dump()
    )


def test_an_option_beats_the_preset_and_both_survive_storage():
    stored = study(preset="paper", estimator="blend").located().model_dump_json()
    (member,) = StudySettings.model_validate_json(stored).members()
    assert (member.label_schema, member.long_sentences, member.estimator) == ("unimorph", "drop", "blend")


def test_entries_override_the_study_and_get_distinct_names(lithuanian):
    settings = study(
        datasets=["a/data", {"dataset": "b/data", "language": "fi"}, str(lithuanian)],
        models=[{"model": "/v/{dataset}{x}.npy", "name": "mine", "layers": [0]}],
        layers="all",
    )
    members = settings.named_members()
    assert [member.dataset_name for member in members] == ["a/data", "b/data", "Lithuanian"]
    assert members[1].settings.language == "fi"
    last = members[2]
    assert (last.series, last.settings.model, last.settings.layers) == (
        "mine",
        "/v/UD_Lithuanian{x}.npy",
        [0],
    )
    assert (
        study(datasets=[str(lithuanian)], models=["fasttext:{language}"]).members()[0].model == "fasttext:lt"
    )


@pytest.mark.parametrize(
    ("request_", "field", "message"),
    [
        ({"datasets": []}, "datasets", "at least 1"),
        ({"model": "gpt2"}, "model", "did you mean models"),
        ({"datasets": [{"dataset": "x", "nam": "y"}]}, "datasets", "did you mean name"),
        ({"models": [3]}, "models", "valid string"),
        ({"datasets": ["x", "x"]}, "datasets", "x is listed twice"),
        ({"estimators": ["map", "map"]}, "estimators", "map is listed twice"),
        ({"estimators": ["map", "blend"], "prior_dof": 9.0}, "prior_dof", "map"),
        ({"k": 0}, "k", "greater than"),
        ({"datasets": list(map(str, range(500))), "models": list("abcde")}, "datasets", "2500 probes"),
        ({"datasets": ["UD_Tamil-TTB"], "models": ["fasttext:{language}"]}, "datasets", 'language = "xx"'),
        ({"datasets": ["UD_Latin"], "ud_folder": "/no/such/folder"}, "ud_folder", "not a folder"),
        ({"datasets": [{"dataset": "x", "skip": "too big"}]}, "datasets", "Every dataset .* too big"),
    ],
)
def test_a_bad_request_names_its_field(request_, field, message):
    with pytest.raises(DimprobeError, match=message) as raised:
        study(**request_).members()
    assert raised.value.field == field


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "named study: paper"), (b"datasets = [", "not valid TOML"), (b"\xff\xfe", "not valid TOML")],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "study.toml").write_bytes(content)
    with pytest.raises(DimprobeError, match=message):
        load_study(tmp_path / "study.toml")


def test_a_file_names_its_study_and_yields_to_overrides(tmp_path):
    (tmp_path / "tense.toml").write_text('datasets = ["sample"]\nk = 3\nschema = "unimorph"')
    settings = load_study(str(tmp_path / "tense.toml"), {"k": 5})
    assert (settings.name, settings.k, settings.label_schema) == ("tense", 5, "unimorph")
    with pytest.raises(DimprobeError, match="The named studies are: paper"):
        named_study(str(tmp_path / "tense"))


def test_the_papers_dry_run_lists_its_work_and_downloads(monkeypatch, tmp_path):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path))
    settings = load_study("paper")
    plan = plan_study(settings)
    assert [(probe.dataset, probe.model) for probe in plan.probes] == [
        (f"UD_{language.name}-{language.treebank}@2.1", model or f"fasttext:{language.code}")
        for model in (MBERT, None)
        for language in PAPER_LANGUAGES
    ]
    assert sum(url.endswith("/r2.1.tar.gz") for url in plan.downloads) == 36
    assert sum(url.endswith(".300.bin.gz") for url in plan.downloads) == 36
    assert {member.estimator for member in settings.members()} == {"map"}


def test_a_ud_folder_replaces_downloads_and_what_it_lacks_is_skipped(test_data):
    plan = plan_study(load_study("paper", {"ud_folder": str(test_data / "ud/r2.1")}))
    reasons = {each.dataset: each.reason for each in plan.skipped}
    assert (len(plan.probes), len(reasons)) == (16, 28)
    assert "has no UD_Czech-PDT or UD_Czech" in reasons["Czech"]
    assert "has no train split" in reasons["Basque"]
    assert not any(url.endswith(".tar.gz") for url in plan.downloads)


def test_another_treebank_of_the_language_never_stands_in(test_data):
    settings = study(datasets=["UD_English-GUM", "UD_English-EWT"], ud_folder=str(test_data / "ud/r2.1"))
    assert [member.dataset_name for member in settings.named_members()] == ["English-EWT"]


def test_steps_become_entries_that_survive_storage():
    settings = study(models=[{"model": "org/pythia", "revision": "step{step}", "steps": [0, 512]}])
    members = StudySettings.model_validate_json(settings.model_dump_json()).named_members()
    assert [(each.series, each.settings.revision) for each in members] == [
        ("pythia, step 0", "step0"),
        ("pythia, step 512", "step512"),
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"models": [{"model": "org/pythia", "steps": [1]}]}, "together with {step}"),
        ({"models": ["run/checkpoint-{step}"]}, "together with {step}"),
        ({"seeds": [1, 1]}, "1 is listed twice"),
        ({"seeds": [1, 2], "seed": 3}, "not both"),
        ({"transfer": True}, "two datasets"),
    ],
)
def test_seeds_steps_and_transfer_are_checked(fields, message):
    with pytest.raises(DimprobeError, match=message):
        study(**fields)
