"""Ranking by the gradient, against patching each head in turn: python -m benchmarks.circuit_ranking

With `rivals`, it is set against integrated gradients and against taking the gradient again after each choice.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.stats import pearsonr, spearmanr
from torch import Tensor

from benchmarks.circuits import GPT2, PUBLISHED_HEADS, indirect_objects
from benchmarks.harness import Row, best_time, data_folder, print_rows, print_table
from probing.data.tables.formats import Tables, tables_in_memory
from probing.edit.edits import Edit, Units
from probing.edit.pairs import Columns, pairs_in
from probing.edit.prompts import Prompter, Trial
from probing.edit.reruns import Editable, Patcher
from probing.encoders.encoder import Layout
from probing.operations.context import Context
from probing.progress import no_progress
from probing.schema.edits import Position
from probing.stats.intervals import Floats
from tests.support.models import PYTHIA

PAIRS, RIVALS_PAIRS, STEPS = 12, 100, 4


class Setting:
    """Every layer of one site, with heads as the units at the site attention."""

    def __init__(self, name: str, site: str, tables: Tables, position: Position) -> None:
        encoder, pairs = Context("cpu").open(name), pairs_in(tables, Columns(), 0, masked=False)
        self.model = encoder.language_model(no_progress)
        self.train, self.test = (
            Prompter(self.model).trials(part[:RIVALS_PAIRS], position, Counter())
            for part in (pairs.train, pairs.test)
        )
        editable = Editable(self.model, encoder.sites("all", site))
        layout = Layout(editable.widths, encoder.namer)
        self.units = (
            Units.heads_of(layout, self.model.runner) if site == "attention" else Units.dimensions_of(layout)
        )
        self.patcher = Patcher(editable, self.train, position)


def measure() -> list[Row]:
    setting = Setting(GPT2, "attention", tables_in_memory(indirect_objects()), "last")
    trials, found = setting.train[:PAIRS], []

    def rank() -> None:
        found.append(
            setting.units.totals(np.sum([each.effects() for each in setting.patcher.batches(trials)], 0))
        )

    fast, start = best_time(rank), time.perf_counter()
    exact = _each_in_turn(setting.model.model, trials)
    slow, estimated = time.perf_counter() - start, found[0]
    shared = len(np.intersect1d(np.argsort(-exact)[:10], np.argsort(-estimated)[:10]))
    return [
        Row(
            f"Ranking GPT-2's {len(exact)} heads at the last position, on {PAIRS} pairs",
            "20× a full pass for each head",
            f"{slow / fast:.0f}× ({fast:.1f} s). Rank correlation {spearmanr(exact, estimated)[0]:.3f}, linear "
            f"{pearsonr(exact, estimated)[0]:.3f}; {shared} of the first 10 are the same",
            slow >= 20 * fast,
        )
    ]


@torch.inference_mode()
def _each_in_turn(model: Any, trials: Sequence[Trial]) -> Floats:
    """The usual loop, with a hook. Its head, too, gets only the last position."""
    prompts = [trial.prompts[0] for trial in trials]
    own = torch.tensor([each.tokens for each in prompts])
    other = torch.tensor([each.other.tokens for each in prompts if each.other])
    answers = torch.tensor([[token for _, (token,), _ in each.reads] for each in prompts])
    projections, sources = [block.attn.c_proj for block in model.transformer.h], {}

    def preference(tokens: Tensor) -> float:
        good, bad = model(tokens, logits_to_keep=1, use_cache=False).logits[:, -1].gather(1, answers).T
        return (good - bad).sum().item()

    def keep(module: object, inputs: tuple[Tensor]) -> None:
        sources[module] = inputs[0][:, -1]

    def patch(head: Tensor, module: object, inputs: tuple[Tensor]) -> None:
        inputs[0][:, -1, head] = sources[module][:, head]

    with ExitStack() as hooks:
        for projection in projections:
            hooks.enter_context(projection.register_forward_pre_hook(keep))
        preference(other)
    clean, effects = preference(own), []
    for projection in projections:
        for head in torch.arange(model.config.n_embd).chunk(model.config.n_head):
            with projection.register_forward_pre_hook(partial(patch, head)):
                effects.append(clean - preference(own))
    return np.array(effects)


def _rivals(setting: Setting, k: int) -> Iterator[list[object]]:
    units, start = setting.units, time.process_time()
    train = list(setting.patcher.batches(setting.train))
    reading, test = time.process_time() - start, list(setting.patcher.batches(setting.test))

    def effects(patched: Any) -> Floats:
        """With each dimension patched by this much already."""
        strength = torch.tensor(
            np.broadcast_to(patched, units.owners.shape), dtype=torch.float32, requires_grad=True
        )
        for batch in train:
            batch.preferences(Edit("set", None, batch.sources, strength)).sum().backward()
        return units.totals(-np.asarray(strength.grad))

    def again() -> list[int]:
        order: list[int] = []
        while len(order) < k:
            order.append(
                next(
                    int(each)
                    for each in np.argsort(-effects(np.isin(units.owners, order)))
                    if each not in order
                )
            )
        return order

    methods: dict[str, Callable[[], list[int]]] = {
        "gradient": lambda: np.argsort(-effects(0))[:k].tolist(),
        "integrated": lambda: np.argsort(-sum(effects((step + 0.5) / STEPS) for step in range(STEPS)))[
            :k
        ].tolist(),
        "taken again": again,
    }
    for name, method in methods.items():
        start = time.process_time()
        order = method()
        seconds, names = reading + time.process_time() - start, units.layout.names(order)
        moved = sum((batch.clean - batch.patched(units.dimensions(order))).sum() for batch in test)
        recovery = moved / sum((batch.clean - batch.other).sum() for batch in test)
        yield [
            setting.model.name,
            k,
            name,
            f"{seconds:.1f}",
            f"{recovery:.3f}",
            len(PUBLISHED_HEADS & {*names}) or "",
        ]


def compare_rivals() -> None:
    files = (str(data_folder("pairs/agreement") / f"nounpp_{split}.json") for split in ("train", "test"))
    rows = list(_rivals(Setting(PYTHIA, "mlp", Columns().read_tables(*files), "all"), 10))
    rows += _rivals(Setting(GPT2, "attention", tables_in_memory(indirect_objects()), "last"), 6)
    print_table(["Model", "Units", "Ranking", "CPU seconds", "Recovery", "Published heads"], rows)


if __name__ == "__main__":
    if "rivals" in sys.argv:
        compare_rivals()
    else:
        print_rows(measure())
