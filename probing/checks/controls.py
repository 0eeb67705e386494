"""Controls: what the same probe achieves where there should be little to find."""

import hashlib
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from probing.checks.probed import Probed
from probing.errors import DimprobeError
from probing.probe.examples import Splits
from probing.probe.selection import select
from probing.progress import Progress
from probing.schema.results import Control


def with_random_labels(probed: Probed) -> Splits:
    """Hewitt and Liang's control task: each form keeps one label, drawn with the training frequencies."""
    task, splits = probed.task, probed.splits
    thresholds = np.bincount(task.train.labels).cumsum()[:-1] / len(task.train.labels)

    def labels(words: NDArray[np.int64]) -> NDArray[np.int64]:
        # A hash, so that a form's label does not depend on which other forms there are.
        keys = (
            f"{probed.seed}\t{task.attribute}\t{probed.dataset.spans.forms[word]}".encode()
            for word in words.tolist()
        )
        draws = [int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48 for key in keys]
        return np.searchsorted(thresholds, draws, side="right")

    return Splits(
        splits.values,
        replace(splits.train, labels=labels(task.train.spans)),
        replace(splits.dev, labels=labels(task.dev.spans)),
        replace(splits.test, labels=labels(task.test.spans)),
    )


def run_control(name: str, splits: Splits, probed: Probed, progress: Progress) -> Control:
    try:
        control = select(splits, probed.options, progress)
    except DimprobeError as error:
        raise DimprobeError(f"In the {name} control: {error}", field="controls") from None
    pairs = zip(probed.selection.curves.accuracy, control.curves.accuracy, strict=False)
    return Control(
        dimensions=control.dimensions,
        curves=control.curves,
        intervals=probed.intervals(control.test_log_probabilities, control.test_predictions, splits),
        majority_accuracy=control.majority_accuracy,
        selectivity=[real - fake for real, fake in pairs],
    )
