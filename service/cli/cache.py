"""`cache`."""

import click
from pydantic_core import to_jsonable_python
from rich import filesize

from probing.encoders.cache.entry import vectors_folder
from probing.encoders.cache.space import CachedVectors, list_entries, size_limit
from probing.encoders.cache.space import prune as prune_entries
from service.cli.options import json_option
from service.terminal import print_json, print_table, say


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """List the cached vectors, the most recently used first, or prune them."""
    if context.invoked_subcommand:
        if as_json:
            raise click.UsageError(f"Put --json after {context.invoked_subcommand}.")
        return
    entries, limit, folder = list_entries(), size_limit(), vectors_folder()
    if as_json:
        print_json({"folder": str(folder), "limit": limit, "entries": to_jsonable_python(entries)})
    else:
        _print_entries(entries)
        say(f"{_total(entries)} of at most {filesize.decimal(limit)}, in {folder}")


@cache.command()
@click.option("--keep-gb", type=click.FloatRange(0, 1e9), help="Stop once this many gigabytes remain.")
@click.option("--unused-days", type=click.FloatRange(0, 1e6), help="Spare what was used in this many days.")
@json_option
def prune(keep_gb: float | None, unused_days: float | None, as_json: bool) -> None:
    """Remove cached vectors, the least recently used first; by default, all that are not being written."""
    removed = prune_entries(keep_bytes=int((keep_gb or 0) * 10**9), unused_for_days=unused_days or 0)
    if as_json:
        print_json({"removed": to_jsonable_python(removed)})
    else:
        _print_entries(removed)
        say(f"Removed {_total(removed)}.")


def _print_entries(entries: list[CachedVectors]) -> None:
    rows = [
        [
            *(entry.key[:8], entry.model, entry.words),
            " ".join([*map(str, entry.layers), *(f"({layer})" for layer in entry.unfinished_layers)]),
            *(filesize.decimal(entry.size), f"{entry.last_used.astimezone():%Y-%m-%d %H:%M}"),
        ]
        for entry in entries
    ]
    if rows:
        print_table(["Key", "Model", "Words", "Layers (unfinished)", "Size", "Last used"], rows)


def _total(entries: list[CachedVectors]) -> str:
    return filesize.decimal(sum(entry.size for entry in entries))
