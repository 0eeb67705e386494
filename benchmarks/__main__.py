"""Every CPU speed target in one table, and the check that results are still the expected ones."""

from benchmarks import (
    ablation,
    cards,
    circuit_ranking,
    embedding,
    expected_curves,
    joint,
    many_classes,
    monitor,
    patching,
    peers,
    reading,
    scale,
    selection,
    startup,
    steering,
    table_reading,
)
from benchmarks.harness import print_rows

if __name__ == "__main__":
    modules = (
        selection,
        scale,
        many_classes,
        peers,
        embedding,
        joint,
        cards,
        patching,
        circuit_ranking,
        steering,
        ablation,
        monitor,
        reading,
        table_reading,
        startup,
        expected_curves,
    )
    print_rows(row for module in modules for row in module.measure())
