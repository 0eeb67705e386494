"""A whole patching curve, against a full forward pass for each point: python -m benchmarks.patching"""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.harness import Row, best_of_rounds, data_folder, print_rows
from probing.edit.pairs import Columns, pairs_in
from probing.edit.prompts import Prompter, Trial
from probing.edit.reruns import Editable, Patcher
from probing.encoders.encoder import Site
from probing.operations.context import Context
from probing.progress import no_progress
from tests.support.models import PYTHIA

LAYER, STEPS = 5, 50


def measure() -> list[Row]:
    files = (str(data_folder("pairs/agreement") / f"simple_{split}.json") for split in ("train", "test"))
    pairs = pairs_in(Columns().read_tables(*files), Columns(), 0, masked=False)
    model = Context("cpu").open(PYTHIA).language_model(no_progress)
    trials = Prompter(model).trials(pairs.test, "last", Counter())
    trials = [trial for trial in trials if len(trial.prompts[0].tokens) == len(_other(trial)) == 3]
    editable = Editable(model, [Site(LAYER, "mlp")])
    patcher = Patcher(editable, trials, "last")
    (batch,) = patcher.batches(trials)
    order = np.argsort(-batch.effects())[:STEPS].tolist()
    plain = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    curves = {}

    def ours() -> float:
        start = time.perf_counter()
        (batch,) = patcher.batches(trials)
        curves["ours"] = [batch.patched(order[:count]) for count in range(1, STEPS + 1)]
        return time.perf_counter() - start

    def baseline() -> float:
        start = time.perf_counter()
        curves["baseline"] = _by_full_passes(plain, trials, order)
        return time.perf_counter() - start

    fast, slow = best_of_rounds(ours, baseline)
    np.testing.assert_allclose(curves["ours"], curves["baseline"], atol=0.01)
    work = (
        f"Patching 1 to {STEPS} of Pythia-70m's neurons at layer {LAYER}, on {len(trials)} pairs in one batch"
    )
    return [
        Row(work, "3× a full pass for each point", f"{slow / fast:.1f}× ({fast:.1f} s)", slow >= 3 * fast)
    ]


def _other(trial: Trial) -> list[int]:
    other = trial.prompts[0].other
    return other.tokens if other else []


@torch.inference_mode()
def _by_full_passes(
    model: AutoModelForCausalLM, trials: Sequence[Trial], order: list[int]
) -> list[np.ndarray]:
    """The usual loop, with a hook. Its head, too, gets only the last position."""
    own = torch.tensor([trial.prompts[0].tokens for trial in trials])
    other = torch.tensor(list(map(_other, trials)))
    answers = torch.tensor([[token for _, (token,), _ in trial.prompts[0].reads] for trial in trials])
    projection, sources, curve = model.gpt_neox.layers[LAYER - 1].mlp.dense_4h_to_h, [], []
    with projection.register_forward_pre_hook(lambda _, inputs: sources.append(inputs[0][:, -1])):
        model(other, logits_to_keep=1, use_cache=False)
    for count in range(1, len(order) + 1):

        def patch(_: object, inputs: tuple[Tensor], chosen: list[int] = order[:count]) -> None:
            inputs[0][:, -1, chosen] = sources[0][:, chosen]

        with projection.register_forward_pre_hook(patch):
            good, bad = model(own, logits_to_keep=1, use_cache=False).logits[:, -1].gather(1, answers).T
        curve.append((good - bad).numpy())
    return curve


if __name__ == "__main__":
    print_rows(measure())
