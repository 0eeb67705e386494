"""`compare`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from probing.outcomes.comparison import PairedResult, paired_tests
from probing.report.tables import MODEL_LABELLED
from probing.schema.curves import HEADLINES
from service.cli.options import json_option, url_option
from service.cli.place import history
from service.client.client import Client, find
from service.client.comparison import comparison_of, probe_of
from service.terminal import print_json, print_table, remark, say
from tasks.job import stands_for_job
from tasks.kinds import PROBE


@click.command()
@click.argument("first")
@click.argument("second")
@click.option("--attribute", help="Compare only this attribute.")
@click.option(
    "--layers",
    type=(int, int),
    help="The layer of the first, and that of the second. For a joint search, its deepest.",
)
@click.option("-k", type=int, help="Compare at this many dimensions. Default: as many as both have.")
@click.option(
    "--figure",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also draw their curves, for print, into this .pdf, .svg or .png file.",
)
@url_option
@json_option
def compare(
    first: str, second: str, figure: Path | None, url: str | None, as_json: bool, **choices: Any
) -> None:
    """Test whether one probe beats another on the same test examples.

    FIRST and SECOND are each a job's id or a folder of a probe's files.
    """
    serving = click.get_current_context().with_resource
    found = [
        find(serving(history(url, probe)) if stands_for_job(probe) else Client(url), probe, PROBE.name)
        for probe in (first, second)
    ]
    sides = [probe_of(each) for each in found]
    pairs = paired_tests(sides[0], sides[1], **choices)
    both = comparison_of(found, [result for side in sides for result in side.results])
    if figure:
        paired = [
            result
            for position, side in enumerate(sides)
            for result in side.results
            if any(
                (result.attribute, result.layer_label) == (pair.attribute, pair.layers[position])
                for pair in pairs
            )
        ]
        replace(both, results=paired).save_figure(figure)
    if as_json:
        print_json({"pairs": [asdict(pair) for pair in pairs]})
    else:
        _print_paired(pairs)
    if both.curves_url:
        remark(f"MLflow: {both.curves_url}")


def _print_paired(pairs: Sequence[PairedResult]) -> None:
    say("First minus second, on the same test examples:\n")
    print_table(
        ["Attribute", "Layers", "Dimensions", "Score", "Difference", "95% interval", "p"],
        [
            [
                *(
                    pair.attribute,
                    " vs ".join(map(str, pair.layers)),
                    pair.test.k,
                    score.label,
                    difference.estimate,
                ),
                *(f"{difference.low:z.3f} to {difference.high:z.3f}", f"{difference.p_value:.4f}"),
            ]
            for pair in pairs
            for score in HEADLINES
            if (difference := getattr(pair.test, score.name, None))
        ],
    )
    if any(pair.model_labelled for pair in pairs):
        say(MODEL_LABELLED)
