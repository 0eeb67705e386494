"""Loopy sum-product belief propagation, and the likelihood that it approximates.

Messages are kept as logarithms, and leave log space only for the product with the tables, after a shift
by their maximum. Each has a mean of 1, so that a factor with nothing to say sends zeros.
"""

import torch
from torch import Tensor

from probing.tagger.network.graph import Chains, FactorGraph

TOLERANCE = 0.05
MAX_ROUNDS = 50
_WORTH_DROPPING_BELOW = 0.6


@torch.no_grad()
def propagate(graph: FactorGraph, unary: Tensor, tables: Tensor, chains: Chains) -> Tensor:
    """The log-messages from factors to variables, (slots, values, words), for `unary` (values, words).

    A round sends every message at once. A sentence stops when none of its messages moves by more than
    `TOLERANCE`, whatever the others do, so its result does not depend on its batch.
    """
    messages = unary.new_zeros(graph.slots, *unary.shape)
    if not graph.slots:
        return messages
    return _settle(graph, unary, graph.log_weights(tables).exp(), chains, messages, MAX_ROUNDS)


def _settle(
    graph: FactorGraph, unary: Tensor, weights: Tensor, chains: Chains, messages: Tensor, rounds: int
) -> Tensor:
    """Update `messages` in place, and return them."""
    moving = torch.ones_like(chains.sentence, dtype=torch.bool)
    for rounds_left in reversed(range(rounds)):
        scores = messages.sum(0).add_(unary)
        cavities = (scores.sub_(graph.spread(scores, "max")) - messages).exp_()
        sent = graph.send(cavities, weights, chains, at_edge=1).flatten(0, 1)
        step = sent.div_(graph.spread(sent, "mean")).log_().view_as(messages).sub_(messages)
        messages.addcmul_(step, moving)

        largest = unary.new_zeros(chains.sentences)
        largest.scatter_reduce_(0, chains.sentence, step.abs_().amax((0, 1)), "amax")
        moving &= (largest > TOLERANCE).index_select(0, chains.sentence)
        unsettled = int(moving.count_nonzero())
        if not unsettled:
            break
        # A CPU's time grows with the words, so it drops settled sentences. A GPU's hardly does.
        if unary.is_cpu and unsettled < _WORTH_DROPPING_BELOW * len(moving):
            keep = moving.nonzero()[:, 0]
            rest = messages.flatten(0, 1).index_select(1, keep).view(graph.slots, -1, unsettled)
            _settle(graph, unary[:, keep], weights, chains.among(keep), rest, rounds_left)
            return messages.index_copy_(2, keep, rest)
    return messages


def log_beliefs(graph: FactorGraph, unary: Tensor, messages: Tensor) -> Tensor:
    """(values, words) The approximate log-marginal of every value."""
    scores = unary + messages.sum(0)
    scores = scores - graph.spread(scores.detach(), "max")
    return scores - graph.spread(scores.exp(), "sum").log()


def negative_log_likelihood(
    graph: FactorGraph, unary: Tensor, tables: Tensor, chains: Chains, messages: Tensor, gold: Tensor
) -> Tensor:
    """log Z − score(gold), summed over sentences. `gold` is (categories, words) places on the value axis.

    log Z is Bethe's: Σᵢ log Zᵢ + Σ_f log Z_f. Here Zᵢ sums a variable's unary factor times its messages, and
    Z_f sums a table times the cavities (belief ÷ message) of its two variables. With messages and cavities
    held fixed, the gradient for any factor is its belief minus the gold indicator. Without loops, both the
    value and the gradient are exact.
    """
    beliefs = log_beliefs(graph, unary, messages)
    is_gold = torch.zeros_like(unary).scatter_(0, gold, 1)
    # Σᵢ log Zᵢ − unary(gold), since a belief is unary + messages − log Zᵢ.
    loss = ((messages.sum(0) - beliefs) * is_gold).sum()
    if not graph.slots:
        return loss

    weights = graph.log_weights(tables)
    cavities = (beliefs.detach() - messages).exp()
    joint = graph.send(cavities, weights.exp(), chains, at_edge=1) * cavities
    log_z = graph.reduce(joint.flatten(0, 1), "sum").log().sum()
    gold_score = (graph.send(is_gold.expand_as(messages), weights, chains, at_edge=0) * is_gold).sum()
    # Each factor was counted from both of its ends.
    return loss + (log_z - gold_score) / 2
