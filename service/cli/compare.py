"""`compare`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from service.cli.options import json_option, url_option
from service.cli.tables import print_paired
from service.terminal import print_json, remark


@click.command()
@click.argument("first")
@click.argument("second")
@click.option("--attribute", help="Compare only this attribute.")
@click.option("--layers", type=(int, int), help="The layer of the first, and that of the second.")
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
    """Test whether one probe beats another on the same test words.

    FIRST and SECOND are each a job's id or a folder of a probe's files.
    """
    from service.client import Client

    client = Client(url)
    pairs = client.paired_test(first, second, **choices)
    both = client.compare([first, second])
    if figure:
        paired = [
            result
            for side, probe in enumerate((first, second))
            for result in client.compare([probe]).results
            if any((result.attribute, result.layer) == (pair.attribute, pair.layers[side]) for pair in pairs)
        ]
        replace(both, results=paired).save_figure(figure)
    if as_json:
        print_json({"pairs": [asdict(pair) for pair in pairs]})
    else:
        print_paired(pairs)
    if both.mlflow_url:
        remark(f"MLflow: {both.mlflow_url}")
