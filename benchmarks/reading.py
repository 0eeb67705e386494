"""Reading and labelling whole treebanks, against `conllu.parse` on the same files."""

import gzip
from functools import partial
from pathlib import Path

import conllu

from benchmarks.harness import Row, best_of_rounds, best_time, print_rows, treebank
from probing.data.labels import single_features
from probing.data.sources import find_files, paths_of
from probing.operations.context import Context
from probing.operations.inputs import prepare_dataset
from probing.schema.probe_request import ProbeSettings

TARGET = 8
SCHEMAS = ("ud", "unimorph")
# Many words with few annotations, and few words with many annotations and multiword tokens.
TREEBANKS = ("UD_English", "UD_Turkish")


def measure() -> list[Row]:
    rows = []
    for name in TREEBANKS:
        request = {"dataset": str(treebank(name))}
        paths = paths_of(find_files(**request))
        baseline, *ours = best_of_rounds(
            partial(best_time, partial(_parse_with_conllu, paths), 1),
            *(
                partial(best_time, partial(_load, ProbeSettings(**request, schema=schema)), 2)
                for schema in SCHEMAS
            ),
        )
        for schema, seconds in zip(SCHEMAS, ours, strict=True):
            ratio = baseline / seconds
            rows.append(
                Row(
                    f"Reading and labelling {name}, {schema} schema",
                    f"{TARGET} times conllu.parse",
                    f"{ratio:.1f} times ({seconds:.2f} s against {baseline:.2f} s)",
                    ratio >= TARGET,
                )
            )
    return rows


def _load(settings: ProbeSettings) -> None:
    single_features.cache_clear()  # a repeat must not profit from the run before it
    prepare_dataset(settings, Context())


def _parse_with_conllu(paths: list[Path]) -> None:
    for path in paths:
        content = path.read_bytes()
        conllu.parse((gzip.decompress(content) if path.suffix == ".gz" else content).decode())


if __name__ == "__main__":
    print_rows(measure())
