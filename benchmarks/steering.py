"""Steering GPT-2: its speed against plain generation, and with --effect, what it does to sentiment."""

import sys
from functools import partial
from itertools import product
from pathlib import Path

import transformers

import probing
from benchmarks.harness import Row, best_of_rounds, best_time, data_folder, print_rows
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
PROMPTS = [" ".join(words) for words in product(SUBJECTS, ["was", "is", "turned out", "seemed", "has been"])]
NEW_TOKENS, SAMPLES, STRENGTHS = 20, 5, [2, 4, 16]
MOST_LOSS, LEAST_DIFFERENCE, MOST_TIME = 0.35, 0.5, 1.15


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


def effect(folder: Path | None) -> list[Row]:
    outcome, sweeps = sentiment_neurons(), []
    sampling = {"samples": SAMPLES, "max_new_tokens": NEW_TOKENS, "batch_size": len(PROMPTS) * SAMPLES}
    for value in ("positive", "negative"):
        steered = outcome.steer(
            PROMPTS, toward=value, strengths=STRENGTHS, judge=JUDGE, judge_label="POSITIVE", **sampling
        )
        print(steered, end="\n\n", flush=True)
        if folder:
            steered.save(folder / value)
        sweeps.append([each for each in steered.results if each.loss_change <= MOST_LOSS])
    rows, found = [], {}
    for method in ("selected", "random"):
        up, down = (
            max((each for each in sweep if each.method == method), key=lambda each: each.strength)
            for sweep in sweeps
        )
        found[method] = (up.judged_share or 0) - (down.judged_share or 0)
        measured = (
            f"{found[method]:+.2f}, at strengths {up.strength:g} and {down.strength:g} and losses of "
            f"{up.loss_change:+.2f} and {down.loss_change:+.2f}"
        )
        target, met = f"≥ {LEAST_DIFFERENCE}", found[method] >= LEAST_DIFFERENCE
        if method == "random":
            target, met = "under half of that", abs(found[method]) < found["selected"] / 2
        work = f"Positive share between the two directions, within {MOST_LOSS} nats: {method} neurons"
        rows.append(Row(work, target, measured, met))
    return rows


if __name__ == "__main__":
    print_rows(effect(Path(sys.argv[2]) if sys.argv[2:] else None) if "--effect" in sys.argv else measure())
