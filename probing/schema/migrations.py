"""What earlier releases stored, brought up to date as it is loaded. The stored files themselves never change.

A document has a `format_version`, and each step takes one version's dict to the next's. A model lists its steps with
`migrating`. Requests have no version, so their steps leave a current request as it is.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

Document = dict[str, Any]
Step = Callable[[Document], Document]

REMOVED_ESTIMATORS = ("crossfit", "student", "pooled")
_RENAMED = {"treebank": "dataset", "treebanks": "datasets", "treebank_name": "dataset_name"}
_NARROWED = re.compile(r"(.+) is probed on the values that the study's probes share: .*\. Left out: (.+)\.")
_POOLING_ROW = re.compile(r'>pooling</th><td class="text"><code>&#34;(mean|first|last|max)&#34;<')


def field_name(name: str | None) -> str | None:
    return name and _RENAMED.get(name, name)


def _renamed(document: Document) -> Document:
    return {_RENAMED.get(name, name): value for name, value in document.items()}


def _with_one_precision(document: Document) -> Document:
    """`weights_type` has become part of `precision`."""
    new = dict(document)
    if weights := new.pop("weights_type", None):
        new["precision"] = new.get("precision", weights) if weights == "float32" else weights
    return new


def request(stored: Document) -> Document:
    """A request of any kind under today's names, with what its preset used to imply spelt out."""
    if "target" in stored:  # A tagger's training, for which no preset meant the paper's model.
        return stored | {"preset": stored.get("preset") or "paper"}
    stored = {name: value for name, value in _with_one_precision(stored).items() if name != "intervene"}
    if not stored.keys() & _RENAMED.keys():
        return stored
    new, preset = _renamed(stored), stored.get("preset")
    if "estimator" not in new:  # The scoring of a tagger.
        return new
    new |= {
        "imitate": preset == "neurons",
        "lower_bounds": preset == "paper",
        "drop_as_mbert": preset == "paper",
    }
    if preset == "neurons" and new.get("folds") is None:
        new["folds"] = "auto"
    if "datasets" in new:
        new["datasets"] = list(map(_renamed, new["datasets"]))
        new["models"] = [
            each | {"model": each["model"].replace("{treebank}", "{dataset}")} for each in new["models"]
        ]
        if new.get("share_values") is None:
            new["share_values"] = preset != "paper"
    return new


def runnable_request(stored: Document) -> Document:
    """The same, with `blend` in place of any estimator that was removed. A result still names its own."""
    new = dict(request(stored))
    if new.get("estimator") in REMOVED_ESTIMATORS:
        new["estimator"] = "blend"
    if "estimators" in new:
        new["estimators"] = ["blend" if each in REMOVED_ESTIMATORS else each for each in new["estimators"]]
    return new


def result_2(result: Document) -> Document:
    """Format 2 of a result. `precision_effect` is dropped, since one of its warnings gives the same figures."""
    new = {
        name: value
        for name, value in _with_one_precision(_renamed(result)).items()
        if name not in ("extreme_words", "precision_effect")
    }
    new["dimension_names"] = result.get("dimension_names") or list(map(str, result["dimensions"]))
    new["lower_bounds"] = result["estimator"] == "map"
    new["cards"] = result.get("cards") or _brief_cards(new, result.get("extreme_words", []))
    return new


def _brief_cards(result: Document, extreme_words: list[Document]) -> list[Document]:
    scores = [0, *(result["curves"].get("nmi") or result["curves"]["r2"])]

    def snippets(passages: list[Document]) -> list[Document]:
        return [
            {
                "tokens": [passage["before"], passage["span"], passage["after"]],
                "activations": [],
                "text": 0,
                "example": None if result.get("unit") == "text" else (1, 2),
                "value": passage["value"],
                "activation": passage["activation"],
                "rank": rank,
            }
            for rank, passage in enumerate(passages, 1)
        ]

    cards = []
    for step, ends in enumerate(extreme_words):
        spreads = ends.get("by_value", {})
        means = {value: spread["mean"] for value, spread in spreads.items() if result["values"]}
        card = {
            "name": result["dimension_names"][step],
            "brief": True,
            "serves": max(means, key=means.__getitem__, default=None),
            "by_value": spreads,
            "added": scores[step + 1] - scores[step],
            "highest": ends["highest"],
            "lowest": ends["lowest"],
            "top": snippets(ends.get("highest_passages", [])),
            "bottom": snippets(ends.get("lowest_passages", [])),
        }
        cards.append(card)
    return cards


def result_3(result: Document) -> Document:
    """`all` used to pool a chat template's own sub-tokens too, which is now called `template`."""
    text_format = result.get("text_format", {})
    if text_format.get("template") is None or text_format["tokens"] != "all":
        return result
    return result | {"text_format": text_format | {"tokens": "template"}}


def outcome_2(outcome: Document) -> Document:
    """For any outcome whose request changed."""
    asked, notes = outcome["settings"], outcome.get("notes", [])
    for name in dict.fromkeys(asked.get("estimators") or [asked.get("estimator")]):
        if name in REMOVED_ESTIMATORS:
            notes = [
                *notes,
                f"This ran with the estimator {name}, since removed. Its settings now say blend.",
            ]
    return outcome | {"settings": runnable_request(asked), "notes": notes}


def outcome_3(outcome: Document) -> Document:
    """For an outcome whose request had `intervene`."""
    return outcome | {"settings": runnable_request(outcome["settings"])}


def probe_outcome_2(outcome: Document) -> Document:
    """Early results lack what only their request, or a note, recorded."""
    asked = outcome["settings"]
    narrowed = filter(None, map(_NARROWED.fullmatch, outcome.get("notes", [])))
    unshared = {note[1]: note[2].split(", ") for note in narrowed}
    known = {name: asked[name] for name in ("seed", "split_by", "pooling")} | {"unshared_values": unshared}
    results = [
        result | {name: value for name, value in known.items() if result.get(name) in (None, {})}
        for result in outcome["results"]
    ]
    return outcome_2(outcome) | {"results": results}


def study_outcome_2(outcome: Document) -> Document:
    origin = {name: outcome["settings"][name] for name in ("seed", "split_by")}
    results = [each | origin if each.get("seed") is None else each for each in outcome["results"]]
    omissions = {kind: list(map(_renamed, outcome["summary"][kind])) for kind in ("skipped", "failed")}
    return outcome_2(outcome) | {"results": results, "summary": outcome["summary"] | omissions}


def bare_result(result: Document, report: Path) -> Document:
    """A folder from the first release has no outcome.json, and records its pooling only in its report's settings."""
    if result.get("pooling") or not report.is_file():
        return result
    row = _POOLING_ROW.search(report.read_text(encoding="utf-8", errors="replace"))
    return result | {"pooling": row and row[1]}


def gaussian_arrays(arrays: dict[str, Any]) -> dict[str, Any]:
    """A Gaussian probe from the first release has covariances, but not their Cholesky factors."""
    import numpy as np  # noqa: PLC0415 (validating a request needs no NumPy)

    return arrays if "factors" in arrays else arrays | {"factors": np.linalg.cholesky(arrays["covariances"])}


def token_cell(cell: str) -> str:
    """test_scores.csv once escaped a negative number as '-1, and such examples must still pair with today's."""
    return cell[1:] if re.fullmatch(r"'-\d+(\.\d+)?(e[-+]?\d+)?", cell) else cell
