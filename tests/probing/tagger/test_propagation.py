"""Belief propagation against enumeration of every assignment."""

from itertools import accumulate, combinations, product
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from probing.tagger import factor_graph
from probing.tagger.factor_graph import Chains, FactorGraph, log_beliefs, negative_log_likelihood, propagate

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
EXACT = {"tolerance": 1e-13, "max_rounds": 200}
LOOP_FREE = {
    "no factors": ([3, 2], [2, 1], False, False),
    "one chain": ([4], [5], True, True),
    "separate chains": ([3, 2], [3, 1], False, True),
    "one pair in each word": ([2, 4], [3], True, False),
    "one word": ([3, 5], [1], True, True),
}


class Case:
    def __init__(self, sizes, lengths, pairs, transitions, *, strength=1.0, seed=0, device="cpu"):
        self.sizes, self.lengths, self.pairs, self.transitions = sizes, lengths, pairs, transitions
        self.starts = [*accumulate(sizes, initial=0)][:-1]
        values, words = sum(sizes), sum(lengths)
        random = torch.Generator().manual_seed(seed)
        unary = torch.randn(values, words, generator=random, dtype=torch.float64)
        tables = strength * torch.randn(2, values, values, generator=random, dtype=torch.float64)
        gold = torch.stack([torch.randint(size, (words,), generator=random) for size in sizes])
        self.unary, self.tables = unary.to(device).requires_grad_(), tables.to(device).requires_grad_()
        self.gold = (gold + torch.tensor(self.starts)[:, None]).to(device)
        self.graph = FactorGraph(sizes, pairs=pairs, transitions=transitions).to(device)
        self.chains = Chains.of(lengths, torch.device(device))

    def messages(self, tolerance=factor_graph.TOLERANCE, max_rounds=factor_graph.MAX_ROUNDS):
        with patch.multiple(factor_graph, TOLERANCE=tolerance, MAX_ROUNDS=max_rounds):
            return propagate(self.graph, self.unary, self.tables, self.chains)

    def beliefs(self, **limits):
        messages = self.messages(**limits)
        return log_beliefs(self.graph, self.unary, messages).exp()

    def loss(self, **limits):
        messages = self.messages(**limits)
        return negative_log_likelihood(self.graph, self.unary, self.tables, self.chains, messages, self.gold)

    def scores(self, assignments):
        """(assignments, categories, words) → the log-weight of each, straight from the definition."""
        categories, first_words = range(len(self.sizes)), set(accumulate(self.lengths, initial=0))
        total = 0 * self.tables.sum()
        for word in range(sum(self.lengths)):
            here, before = assignments[:, :, word].T, assignments[:, :, word - 1].T
            total = total + sum(self.unary[here[a], word] for a in categories)
            if self.pairs:
                total = total + sum(self.tables[0, here[a], here[b]] for a, b in combinations(categories, 2))
            if self.transitions and word not in first_words:
                total = total + sum(self.tables[1, before[a], here[a]] for a in categories)
        return total

    def log_z(self):
        words = sum(self.lengths)
        choices = [range(start, start + size) for start, size in zip(self.starts, self.sizes, strict=True)]
        every = torch.tensor([*product(*[values for values in choices for _ in range(words)])])
        return self.scores(every.view(-1, len(self.sizes), words).to(self.unary.device)).logsumexp(0)

    def marginals(self):
        return torch.autograd.grad(self.log_z(), self.unary)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", LOOP_FREE.values(), ids=LOOP_FREE)
def test_marginals_are_exact_without_loops(shape, device):
    case = Case(*shape, strength=2, device=device)
    assert_close(case.beliefs(**EXACT), case.marginals(), atol=1e-11, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", LOOP_FREE.values(), ids=LOOP_FREE)
def test_loss_and_gradient_are_exact_without_loops(shape, device):
    case = Case(*shape, strength=2, device=device)
    loss, exact = case.loss(**EXACT), case.log_z() - case.scores(case.gold[None])[0]
    assert_close(loss, exact, atol=1e-10, rtol=0)
    weights = (case.unary, case.tables)
    found = torch.autograd.grad(loss, weights, materialize_grads=True)
    assert_close(found, torch.autograd.grad(exact, weights), atol=1e-10, rtol=0)


def test_marginals_are_exact_when_the_tables_that_matter_form_a_tree():
    # Categories 2 and 3 hang on 0, and 1 on 3; the words are joined through category 1 alone.
    case = Case([2, 3, 2, 4], [2], True, True, strength=2)
    kept = torch.zeros_like(case.tables)
    for matrix, a, b in [(0, 0, 2), (0, 0, 3), (0, 1, 3), (1, 1, 1)]:
        kept[matrix] += torch.outer(case.graph.category == a, case.graph.category == b)
    case.tables = case.tables * kept
    assert_close(case.beliefs(**EXACT), case.marginals(), atol=1e-11, rtol=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("sizes", "lengths"), [([2, 3, 4], [3]), ([2, 3, 2, 2], [2, 1])])
def test_marginals_are_close_with_loops(sizes, lengths, seed):
    case = Case(sizes, lengths, True, True, strength=0.5, seed=seed)
    exact = case.marginals()
    error, without_messages = (case.beliefs() - exact).abs(), (case.beliefs(max_rounds=0) - exact).abs()
    assert error.max() < 0.1
    assert error.mean() < min(0.02, without_messages.mean() / 5)


def test_loopy_beliefs_match_a_textbook_implementation():
    case = Case([2, 3, 4], [3], True, True)
    blocks = [slice(start, start + size) for start, size in zip(case.starts, case.sizes, strict=True)]
    tables = {}
    for word, (a, b) in product(range(3), combinations(range(3), 2)):
        tables[(word, a), (word, b)] = case.tables[0, blocks[a], blocks[b]]
    for word, a in product(range(2), range(3)):
        tables[(word, a), (word + 1, a)] = case.tables[1, blocks[a], blocks[a]]
    tables |= {(second, first): table.T for (first, second), table in tables.items()}
    messages = {edge: torch.zeros(table.shape[1]) for edge, table in tables.items()}

    def heard(variable, but=None):
        others = [message for (sender, to), message in messages.items() if to == variable and sender != but]
        return case.unary[blocks[variable[1]], variable[0]] + sum(others)

    for _ in range(7):
        messages = {
            (sender, to): (heard(sender, but=to)[:, None] + table).logsumexp(0)
            for (sender, to), table in tables.items()
        }
    expected = torch.stack([torch.cat([heard((word, a)).softmax(0) for a in range(3)]) for word in range(3)])
    assert_close(case.beliefs(tolerance=0, max_rounds=7), expected.T, atol=1e-11, rtol=0)


def test_gradient_is_close_with_loops():
    case = Case([2, 3, 4], [3], True, True, strength=0.5)
    exact = torch.autograd.grad(case.log_z() - case.scores(case.gold[None])[0], case.tables)
    assert_close(torch.autograd.grad(case.loss(), case.tables), exact, atol=0.05, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_sentence_gets_the_same_beliefs_in_any_batch(device):
    case = Case([2, 5, 3, 4], [1, 9, 2, 4], True, True, device=device)
    together = case.beliefs().split(case.lengths, dim=1)
    for unary, expected in zip(case.unary.split(case.lengths, dim=1), together, strict=True):
        messages = propagate(case.graph, unary, case.tables, Chains.of([unary.shape[1]], unary.device))
        assert_close(log_beliefs(case.graph, unary, messages).exp(), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_extreme_weights_stay_finite_in_float32(device):
    case = Case([2, 5, 3, 4], [6, 2], True, True, strength=200, device=device)
    case.unary = (300 * case.unary).detach().float().requires_grad_()
    case.tables = case.tables.detach().float().requires_grad_()
    loss = case.loss()
    assert all(
        part.isfinite().all() for part in (loss, *torch.autograd.grad(loss, (case.unary, case.tables)))
    )
    assert_close(case.beliefs().sum(0).cpu(), torch.full((8,), 4.0))
