"""Options are generated from the settings model, so these follow a command line into a request."""

import click
import pytest
from click.testing import CliRunner

from probing.schema.probe_request import ProbeSettings
from service.cli.options import given, settings_options
from service.terminal import print_table


def request_from(line):
    @click.command()
    @settings_options(ProbeSettings, skip={"dataset"})
    def command(**options):
        return given(options)

    return CliRunner().invoke(command, line, standalone_mode=False, catch_exceptions=False).return_value


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--preset paper --schema ud -k 5", {"preset": "paper", "schema": "ud", "k": 5}),
        ("--layer 0 --layer 12", {"layers": [0, 12]}),
        ("--layer all", {"layers": "all"}),
        ("--preset neurons --baseline none", {"preset": "neurons", "baselines": []}),
        ("--attribute Case --pos NOUN --pos ADJ", {"attributes": ["Case"], "pos": ["NOUN", "ADJ"]}),
        (
            "--diagonal --prior-strength 2.5 --bootstrap 0",
            {"diagonal": True, "prior_strength": 2.5, "bootstrap": 0},
        ),
        ("--plot-pair 1 2 --control untrained", {"plot_pairs": [(1, 2)], "controls": ["untrained"]}),
    ],
)
def test_only_what_was_typed_reaches_the_request(line, expected):
    assert request_from(line) == expected
    ProbeSettings(dataset="sample", **expected)


def test_a_word_for_layers_stands_alone():
    with pytest.raises(click.BadParameter, match="'all' stands alone"):
        request_from("--layer all --layer 3")


def test_users_text_is_neither_markup_nor_a_terminal_command(capsys):
    print_table(["[b]"], [["[/red] :smile: \x1b[2J"]])
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[::2]] == [
        "[b]",
        r"[/red] :smile: \x1b[2J",
    ]
