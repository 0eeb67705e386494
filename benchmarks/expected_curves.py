"""The paper preset against curves from an independent float64 implementation."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import probing
from benchmarks.harness import Row, print_rows, treebank

LANGUAGES = ("Lithuanian", "Belarusian", "Afrikaans", "Turkish")
NEAR_TIE = 1e-5


def departures(results: list[dict[str, Any]], file: Path) -> list[str]:
    """An order may part from the expected one only at a near tie. Until then NMI agrees to 1e-3."""
    expected = {curve["attribute"]: curve for curve in json.loads(file.read_text())}
    if sorted(result["attribute"] for result in results) != sorted(expected):
        return [f"the attributes are not {sorted(expected)}"]
    faults = []
    for result in results:
        name, curve = result["attribute"], expected[result["attribute"]]
        agree = np.equal(result["dimensions"], curve["dimensions"])
        steps = len(agree) if agree.all() else int(agree.argmin())
        if result["values"] != curve["values"]:
            faults.append(f"{name} has other values")
        if steps < len(agree) and curve["margin"][steps] >= NEAR_TIE:
            faults.append(f"{name} parts at step {steps + 1}")
        if not np.allclose(result["curves"]["nmi"][:steps], curve["nmi"][:steps], rtol=1e-3, atol=1e-3):
            faults.append(f"{name} has another NMI")
    return faults


def measure() -> list[Row]:
    faults, attributes = [], 0
    for language in LANGUAGES:
        source = treebank(f"UD_{language}")
        results = [result.model_dump() for result in probing.run(source, preset="paper").results]
        expected = source.parents[2] / "expected" / "curves" / f"UD_{language}.json"
        faults += [f"{language}: {fault}" for fault in departures(results, expected)]
        attributes += len(results)
    measured = "; ".join(faults) or f"All {attributes} attributes match"
    return [
        Row(f"Expected curves: {', '.join(LANGUAGES)}", "The same dimensions and NMI", measured, not faults)
    ]


if __name__ == "__main__":
    print_rows(measure())
