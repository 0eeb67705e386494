import pytest

from probing.errors import DimprobeError
from probing.schema.fields import parse_settings
from probing.schema.probe_request import ProbeSettings


def parse(**request):
    return parse_settings(ProbeSettings, {"dataset": "sample", **request})


def test_the_preset_sets_three_options_and_an_explicit_one_beats_it():
    paper = parse(preset="paper")
    assert (paper.label_schema, paper.estimator, paper.long_sentences) == ("unimorph", "map", "drop")
    mixed = parse(preset="paper", estimator="blend", schema="ud")
    assert (mixed.label_schema, mixed.estimator, mixed.long_sentences) == ("ud", "blend", "drop")


def test_settings_survive_json():
    settings = parse(preset="paper", schema="ud", layers=[0, 3], plot_pairs=[[1, 2]], prior_dof=900)
    assert ProbeSettings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    ("fields", "field", "message"),
    [
        ({"estimater": "map"}, "estimater", r"did you mean estimator\?\)\.$"),
        ({"zzz": 1}, "zzz", "The options are dataset, "),
        ({"estimator": "best"}, "estimator", "'blend', 'map' or 'mle'"),
        ({"preset": "fast"}, "preset", "'paper'"),
        ({"k": True}, "k", "integer"),
        ({"k": 0}, "k", "greater than or equal to 1"),
        ({"layers": "first"}, "layers", "list; or .*'last' or 'all'"),
        ({"model": "a\nb"}, "model", "control characters"),
        ({"preset": "paper", "prior_strength": 10}, "prior_strength", "map estimator has no prior_strength"),
        ({"given_dimensions": [1, 1]}, "given_dimensions", "once"),
        ({"plot_pairs": [[4, 4]]}, "plot_pairs", "different"),
    ],
)
def test_a_fault_names_its_field_and_what_is_allowed(fields, field, message):
    with pytest.raises(DimprobeError, match=message) as raised:
        parse(**fields)
    assert raised.value.field == field
