"""Steering GPT-2: its speed against plain generation, and with --effect, what it does to sentiment."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import transformers

import probing
from benchmarks.harness import Row, best_of_rounds, best_time, data_folder, print_rows, print_table
from probing.outcomes.base import Outcome

GPT2, JUDGE = "openai-community/gpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = [
    "The food",
    "The hotel",
    "The film",
    "My day",
    "The service",
    "This phone",
    "The book",
    "Our trip",
]
PROMPTS = [
    " ".join(words)
    for words in product(
        SUBJECTS, ["was", "is", "turned out", "seemed", "has been", "felt", "will be", "looked"]
    )
]
NEW_TOKENS, MOST_TIME = 20, 1.15


def sentiment_neurons() -> Outcome:
    neurons = {"preset": "neurons", "cards": False, "baselines": []}
    return probing.run(data_folder("labelled", "nusax-english"), model=GPT2, quiet=True, **neurons)


def measure() -> list[Row]:
    outcome, rows = sentiment_neurons(), []
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        GPT2, padding_side="left", pad_token="<|endoftext|>"
    )
    for batch in (1, 32):
        inputs = tokenizer(PROMPTS[:batch], padding=True, return_tensors="pt")
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        generate = partial(
            model.generate, **inputs, **lengths, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        plain = partial(best_time, generate, 1)

        def steered(timer: partial[float] = plain) -> float:
            with outcome.steering(model, toward="positive", strength=8):
                return timer()

        before, after = best_of_rounds(plain, steered)
        measured = f"{after / before:.2f}× ({after:.2f} s against {before:.2f} s)"
        work = f"Steered generation, GPT-2, a batch of {batch}"
        rows.append(Row(work, f"≤ {MOST_TIME}× plain", measured, after <= MOST_TIME * before))
    return rows


def effect(folder: Path | None) -> Iterator[list[object]]:
    """For each dataset and method, the share judged positive when steering toward it, and when steering away."""
    sets = {
        "SST-2": (data_folder("sparse-probes", "classes") / "92_glue_sst2.csv", ["1", "0"]),
        "NusaX": (data_folder("labelled", "nusax-english"), ["positive", "negative"]),
    }
    for name, (data, values) in sets.items():
        outcome = probing.run(data, model=GPT2, cards=False, baselines=[], folds=0, quiet=True)
        up, down = (outcome.steer(PROMPTS, toward=value, judge=JUDGE, quiet=True) for value in values)
        for steered, value in zip((up, down), values, strict=True) if folder else ():
            steered.save(Path(folder or "", f"{name} {value}"))
        for method in ("none", *up.method_names):
            raised, lowered = up.best(method), down.best(method)
            shares = [raised.judged_share or 0, 1 - (lowered.judged_share or 0)]
            figures = (*shares, shares[0] - shares[1], max(raised.loss_change, lowered.loss_change))
            yield [name, method, *(f"{each:.2f}" for each in figures)]


if __name__ == "__main__":
    if "--effect" in sys.argv:
        headings = ["Labels", "Method", "Toward positive", "Toward negative", "Difference", "Rise in loss"]
        print_table(headings, effect(Path(sys.argv[2]) if sys.argv[2:] else None))
    else:
        print_rows(measure())
