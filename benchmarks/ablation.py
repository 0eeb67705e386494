"""Ranking every neuron by effect, against a plain forward pass over the same texts."""

import pandas
import torch
import transformers

from benchmarks.harness import Row, best_of_rounds, best_time, data_folder, print_rows
from probing.data.inputs import Spans
from probing.edit.edits import Editor
from probing.edit.loss import Moments, gradients_of, passages_of
from probing.operations.context import Context
from probing.progress import no_progress

MODELS, MOST_TIME, BATCH = ("EleutherAI/pythia-70m", "openai-community/gpt2"), 4, 8


def row(name: str, texts: list[str]) -> Row:
    encoder = Context().open(name)
    model = encoder.language_model(no_progress)
    editor = Editor(model.runner, encoder.sites("all", "mlp"))
    passages = passages_of(model, Spans.of_whole_texts(texts), range(len(texts)), "mean")
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    by_length = sorted((each.tokens for each in passages), key=len)

    @torch.inference_mode()
    def forward() -> None:
        for start in range(0, len(by_length), BATCH):
            plain(**model.runner.collate(by_length[start : start + BATCH]), use_cache=False)

    def rank() -> None:
        moments = Moments(1, sum(editor.widths.values()))
        for found in gradients_of(model.runner, editor, passages, no_progress):
            moments.add(found, dict.fromkeys(range(len(texts)), 0))

    before, after = best_of_rounds(lambda: best_time(forward, 1), lambda: best_time(rank, 1), rounds=2)
    measured = f"{after / before:.2f}× ({after:.1f} s against {before:.1f} s)"
    return Row(
        f"Ranking every neuron of {name}",
        f"≤ {MOST_TIME}× a forward pass",
        measured,
        after <= MOST_TIME * before,
    )


def measure() -> list[Row]:
    texts = pandas.read_csv(data_folder("labelled", "sib200-languages") / "languages.csv").text[::16].tolist()
    return [row(name, texts) for name in MODELS]


if __name__ == "__main__":
    print_rows(measure())
