"""What holds the paper's tagger back: one change at a time, on Hungarian's dev sentences.

python -m benchmarks.tagger_ablations [NAME]...     # the table in docs/tagger.md, or some of its rows
"""

import argparse
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.harness import hardware, print_table
from benchmarks.tagger import trained, udpipe_scores
from probing.operations.context import Context
from probing.schema.tagger_jobs import EvaluationSettings, TaggingScores
from probing.tagger.card import Sentence
from probing.tagger.evaluation import evaluate_tagger
from probing.tagger.factor_graph import FactorGraphHead, log_beliefs, propagate

PAIR = {"source": "UD_Finnish", "target": "UD_Hungarian", "size": 100}
SMALL = {
    **PAIR,
    **{"lstm_width": 64, "lstm_layers": 1, "character_width": 32, "source_size": 1000, "upsample": 5},
    **{"learning_rate": 0.005, "epochs": 25, "patience": 4},
}
AT_910 = {**SMALL, "size": 910, "upsample": 1}
# At layer 0 a word's vector knows nothing of its neighbours, so transitions must help.
NO_CONTEXT = {**PAIR, "preset": "multilingual", "source": None, "encoder_layer": 0}
IN_CONTEXT = {**NO_CONTEXT, "encoder_layer": 6}


def unrolled_beliefs(
    head: FactorGraphHead, words: Tensor, sentences: Sequence[Sentence], language: int
) -> Tensor:
    """Two rounds of belief propagation that autograd can follow."""
    graph, (unary, tables, chains) = head.graph, head.factors(words, sentences, language)
    weights, messages = graph.log_weights(tables).exp(), unary.new_zeros(graph.slots, *unary.shape)
    for _ in range(2):
        scores = messages.sum(0) + unary
        cavities = (scores - graph.spread(scores.detach(), "max") - messages).exp()
        sent = graph.send(cavities, weights, chains, at_edge=1).flatten(0, 1)
        messages = (sent / graph.spread(sent.detach(), "mean")).log().view_as(messages)
    return log_beliefs(graph, unary, messages)


def unrolled_loss(
    head: FactorGraphHead, words: Tensor, sentences: Sequence[Sentence], language: int
) -> Tensor:
    gold = head.values_of_bundle[head.gold_bundles(sentences)] + head.first_value
    return -unrolled_beliefs(head, words, sentences, language).gather(0, gold.T).sum()


def unrolled_predict(head: FactorGraphHead, *batch: Any) -> tuple[Tensor, Tensor]:
    return head.decode(unrolled_beliefs(head, *batch).exp())


def predict_seen_bundle(head: FactorGraphHead, *batch: Any) -> tuple[Tensor, Tensor]:
    """The bundle of training whose values have the largest product of beliefs."""
    unary, tables, chains = head.factors(*batch)
    beliefs = log_beliefs(head.graph, unary, propagate(head.graph, unary, tables, chains)).T
    places = head.values_of_bundle + head.first_value
    chosen = (beliefs @ beliefs.new_zeros(len(places), beliefs.shape[1]).scatter_(1, places, 1).T).argmax(1)
    return head.values_of_bundle[chosen], beliefs.gather(1, places[chosen]).exp()


# Options that are functions replace the head's methods.
ABLATIONS: dict[str, dict[str, Any]] = {
    "factor graph": SMALL,
    "baseline": {**SMALL, "architecture": "baseline"},
    "tables' step ÷ 5": {**SMALL, "table_learning_rate": 0.001},
    "tables' step × 6": {**SMALL, "table_learning_rate": 0.03},
    "exact gradient of two rounds": {**SMALL, "loss": unrolled_loss, "predict": unrolled_predict},
    "no tables": {**SMALL, "pairwise": False, "transitions": False},
    "no source": {**SMALL, "source": None, "upsample": 10},
    "factor graph at 910": AT_910,
    "tables' step ÷ 5 at 910": {**AT_910, "table_learning_rate": 0.001},
    "baseline at 910": {**AT_910, "architecture": "baseline"},
    "XLM-R layer 0": NO_CONTEXT,
    "XLM-R layer 0, no transitions": {**NO_CONTEXT, "transitions": False},
    "XLM-R layer 6": IN_CONTEXT,
    "XLM-R layer 6, no transitions": {**IN_CONTEXT, "transitions": False},
}


def row(name: str, out: Path) -> list[object]:
    options = dict(ABLATIONS[name])
    with ExitStack() as patches:
        for method in {"loss", "predict"} & set(options):
            patches.enter_context(patch.object(FactorGraphHead, method, options.pop(method)))
        outcome = trained(out / name, **options)
        seen_only = ""
        if outcome.settings.architecture == "factor_graph" and not ABLATIONS[name].keys() & {
            "predict",
            "preset",
        }:
            patches.enter_context(patch.object(FactorGraphHead, "predict", predict_seen_bundle))
            request = EvaluationSettings(tagger=str(out / name), dataset=outcome.settings.target, split="dev")
            seen_only = _cell(evaluate_tagger(request, Context().open).scores)
    early = max(outcome.epochs[:6], key=lambda epoch: epoch.dev.micro_f1)
    return [
        name,
        f"{outcome.best_epoch} of {len(outcome.epochs)}",
        _cell(outcome.dev),
        _cell(early.dev),
        seen_only,
    ]


def _cell(scores: TaggingScores) -> str:
    return f"{100 * scores.accuracy:.1f} / {100 * scores.micro_f1:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {'; '.join(ABLATIONS)}")
    parser.add_argument("--out", type=Path, help="keep the taggers here, and resume from them")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ABLATIONS):
        parser.error(f"no such row: {min(unknown)}")

    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            ["Tagger", "Epoch kept", "TaggingScores", "Within 6 epochs", "Decoding only seen bundles"],
            (row(name, arguments.out or Path(scratch)) for name in arguments.names or ABLATIONS),
        )
    for size in () if arguments.names else (100, 910):
        print(f"| UDPipe 1 at {size} | | {_cell(udpipe_scores('UD_Hungarian', size, 'dev'))} | | |")


if __name__ == "__main__":
    main()
