"""Monitors: the cost of watching a model; with --recall or --long, recall at 1% false positives in documents."""

import sys
from functools import partial

import numpy as np
import pandas
import transformers

import probing
from benchmarks.harness import Row, best_of_rounds, best_time, data_folder, print_rows
from probing.edit.windows import conformal_threshold
from probing.outcomes.probe import ProbeOutcome

MODEL, RATE, LEAST_RECALL, MOST_TIME = "EleutherAI/pythia-70m", 0.01, 0.9, 1.1
FITTED_ON, NEW_TOKENS = 800, 40
CONCEPTS = {"clickbait": "105_click_bait.csv", "news of Obama": "22_headline_isobama.csv"}


def fitted(file: str) -> tuple[ProbeOutcome, str, list[str], list[str]]:
    """A probe on some of a table's texts; its value; and the remaining texts with that value, and without."""
    rows = pandas.read_csv(data_folder("sparse-probes", "classes") / file, dtype=str).drop_duplicates(
        "prompt"
    )
    rows = rows.sample(frac=1, random_state=0)
    value, rest = "clickbait" if "clickbait" in set(rows.target) else "True", rows[FITTED_ON:]
    outcome = probing.run(
        rows[:FITTED_ON][["prompt", "target"]], model=MODEL, cards=False, folds=0, quiet=True
    )
    return outcome, value, list(rest.prompt[rest.target == value]), list(rest.prompt[rest.target != value])


def documents(count: int, size: int, ordinary: list[str], hidden: list[str], seed: int) -> pandas.DataFrame:
    """Documents of `size` ordinary texts. If there are any to hide, a third hold one."""
    generator, rows = np.random.default_rng(seed), []
    for number in range(count):
        lines, holds = generator.choice(ordinary, size).tolist(), bool(hidden) and number % 3 == 0
        if holds:
            lines.insert(generator.integers(size + 1), hidden[number // 3])
        rows.append({"text": "\n".join(lines), "label": holds})
    return pandas.DataFrame(rows)


def detection(name: str, file: str) -> list[Row]:
    outcome, value, hidden, ordinary = fitted(file)
    calibration, watched = documents(200, 15, ordinary, [], 0), documents(240, 15, ordinary, hidden, 1)
    found = probing.monitor(outcome, watched, value=value, calibration=list(calibration.text), quiet=True)
    own = found.detection["monitor"]
    recalls = ", ".join(f"{kind} {each.recall:.2f}" for kind, each in found.detection.items())
    rows = [
        Row(
            f"Recall of {name} among 15 other texts", f"≥ {LEAST_RECALL}", recalls, own.recall >= LEAST_RECALL
        )
    ]

    scores = found.monitor.score(documents(600, 15, ordinary, [], 2)).score.to_numpy()
    generator = np.random.default_rng(0)
    splits = (np.split(generator.permutation(scores), [200]) for _ in range(200_000))
    rate = np.mean([(rest > conformal_threshold(calibrated, RATE)).mean() for calibrated, rest in splits])
    return [
        *rows,
        Row(
            "Ordinary documents flagged, over 200,000 calibrations",
            f"≤ {RATE:.0%}",
            f"{rate:.3%}",
            rate <= RATE,
        ),
    ]


def long_documents() -> Row:
    outcome, value, hidden, ordinary = fitted(CONCEPTS["clickbait"])
    monitor = outcome.monitor(list(documents(99, 400, ordinary, [], 0).text), value=value, quiet=True)
    watched = documents(90, 400, ordinary, hidden, 1).query("label")
    recall = monitor.score(watched).flagged.mean()
    return Row(
        "Recall of clickbait in 5,000 sub-tokens",
        f"≥ {LEAST_RECALL}",
        f"{recall:.2f}",
        recall >= LEAST_RECALL,
    )


def measure() -> list[Row]:
    outcome, value, _, ordinary = fitted(CONCEPTS["clickbait"])
    monitor, rows = outcome.monitor(ordinary[:100], value=value, quiet=True), []
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        MODEL, padding_side="left", pad_token="<|endoftext|>"
    )
    for batch in (1, 32):
        lengths = {
            "min_new_tokens": NEW_TOKENS,
            "max_new_tokens": NEW_TOKENS,
            "pad_token_id": tokenizer.pad_token_id,
        }
        inputs = tokenizer(ordinary[:batch], padding=True, return_tensors="pt")
        plain = partial(best_time, partial(model.generate, **inputs, **lengths), 1)

        def watched(timer: partial[float] = plain) -> float:
            with monitor.watching(model):
                return timer()

        before, after = best_of_rounds(plain, watched, rounds=5)
        measured = f"{after / before:.2f}× ({after:.2f} s against {before:.2f} s)"
        rows.append(
            Row(
                f"Watched generation, a batch of {batch}",
                f"≤ {MOST_TIME}× plain",
                measured,
                after <= MOST_TIME * before,
            )
        )
    return rows


if __name__ == "__main__":
    parts = {
        "--recall": lambda: [row for each in CONCEPTS.items() for row in detection(*each)],
        "--long": lambda: [long_documents()],
    }
    print_rows(parts.get("".join(sys.argv[1:]), measure)())
