"""How the tagger's results are shown to people."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from service.terminal import print_table, remark, say

if TYPE_CHECKING:
    from probing.schema.tagger_jobs import EvaluationOutcome, Scores, TaggerOutcome, TaggingOutcome


def print_training(outcome: "TaggerOutcome") -> None:
    sentences = outcome.sentences
    say(
        f"{' → '.join(outcome.languages)} · {sentences['source']:,} source and {sentences['target']:,} target "
        f"sentences · kept epoch {outcome.best_epoch} of {len(outcome.epochs)}\n"
    )
    _print_scores(outcome.scores_by_split())
    _print_notes(outcome.notes)


def print_evaluation(outcome: "EvaluationOutcome") -> None:
    say(f"{outcome.settings.treebank} · language {outcome.language}\n")
    _print_scores({outcome.split: outcome.scores})
    say()
    print_table(["Category", "F1"], outcome.scores.category_f1.items())
    _print_notes(outcome.notes)


def print_tagging(outcome: "TaggingOutcome") -> None:
    """On stderr: stdout is for the CoNLL-U."""
    remark(f"Tagged {outcome.words:,} words in {outcome.sentences:,} sentences, as {outcome.language}.")
    _print_notes(outcome.notes)


def _print_scores(by_split: "Mapping[str, Scores]") -> None:
    from probing.schema.tagger_jobs import SCORE_NAMES

    print_table(
        ["Split", "Words", *SCORE_NAMES.values(), "New bundles right"],
        [
            [split, each.words, *each.headline().values(), f"{each.new_bundles_right} of {each.new_bundles}"]
            for split, each in by_split.items()
        ],
    )


def _print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        remark(f"Note: {note}")
