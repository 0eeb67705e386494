"""Computing each shared prefix once.

In a causal model, texts that begin alike have the same states there. So sorted texts are merged into a prefix tree,
whose nodes make one row of a batch. A node's position is its depth, and it attends only to its ancestors.
"""

import sys
from collections.abc import Sequence
from os.path import commonprefix

import numpy as np
import torch

from probing.encoders.encoder import Site
from probing.encoders.hf.preprocessing import Batch, Piece, TokenCollator, Window
from probing.encoders.hf.runner import Runner, pack
from probing.encoders.hf.tree_attention import Tree

# A tree has about this many nodes, besides what its texts share. Each tree computes a common prefix again.
_ROW_NODES = 512
# Trees are used only if they leave at most this share of the tokens, since their attention is slower.
_WORTH_SHARING = 0.92
# A tree's mask replaces the model's own, so no row may be longer than any of these settings.
_LENGTH_LIMITS = (
    *("sliding_window", "sliding_window_size", "window_size", "attention_window_size"),
    *("attention_chunk_size", "max_position_embeddings"),
)
_SAMPLE = [[5, 6, 7, 8, 9], [5, 6, 10, 11], [5, 12], [13, 6, 7]]


def batches_of(
    runner: Runner, windows: Sequence[Window], max_tokens: int, max_pieces: int = sys.maxsize
) -> list[list[Window]]:
    """The windows in batches, merged into trees where that saves work and the model gives the same states."""
    kinds = [list(windows)]
    if isinstance(runner.collator, TokenCollator) and runner.passes("prefix tree", _agrees_with_plain_pass):
        config = runner.stack.config.get_text_config()
        limits = [limit for name in _LENGTH_LIMITS if isinstance(limit := getattr(config, name, None), int)]
        rows = _merged(windows, min((limit for limit in limits if limit > 0), default=sys.maxsize))
        if sum(map(length_of, rows)) <= _WORTH_SHARING * sum(map(length_of, windows)):
            kinds = [
                [row for row in rows if row.nodes is None],
                [row for row in rows if row.nodes is not None],
            ]
    return [
        batch
        for rows in kinds
        for batch in pack(
            rows,
            length_of,
            max_tokens,
            runner.max_padding,
            load=lambda row: len(row.pieces),
            max_load=max_pieces,
        )
    ]


def length_of(window: Window) -> int:
    return window.length


def _merged(windows: Sequence[Window], longest: int) -> list[Window]:
    """The windows as trees of at most `longest` nodes. One that is alone in its row stays as it is."""
    rows: list[list[tuple[Window, int]]] = []
    nodes = 0
    for window in sorted(windows, key=lambda window: window.content):
        shared = len(commonprefix([rows[-1][-1][0].content, window.content])) if rows else 0  # noqa: RUF071 (tokens)
        nodes += window.length - shared
        if rows and nodes <= min(longest, _ROW_NODES + 2 * shared):
            rows[-1].append((window, shared))
        else:
            rows.append([(window, 0)])
            nodes = window.length
    return [_tree_of(row) if len(row) > 1 else row[0][0] for row in rows]


def _tree_of(row: list[tuple[Window, int]]) -> Window:
    """From sorted windows, each with the number of tokens that it shares with the one before."""
    tokens: list[int] = []
    depths: list[int] = []
    ends = np.zeros(sum(window.length - shared for window, shared in row), np.int64)
    path: list[int] = []
    nodes: list[int] = []
    pieces = []
    for window, shared in row:
        path[shared:] = range(len(tokens), len(tokens) + window.length - shared)
        tokens += window.content[shared:]
        depths += range(shared, window.length)
        ends[path] = len(tokens)
        offset = len(nodes)
        pieces += [
            Piece(example, offset + start, offset + stop, whole)
            for example, start, stop, whole in window.pieces
        ]
        nodes += path
    return Window(Tree(tokens, depths, ends), len(tokens), pieces, np.array(nodes))


def _agrees_with_plain_pass(runner: Runner) -> bool:
    """Recurrent and convolutional blocks, ALiBi and attention in both directions all fail this."""
    windows = [
        Window(tokens, len(tokens), [Piece(0, 0, len(tokens), len(tokens))]) for tokens in sorted(_SAMPLE)
    ]

    def states(rows: list[Window]) -> torch.Tensor:
        keywords, pooled = runner.collate([row.content for row in rows]), Batch.of(rows).pooled
        return runner.read(keywords, [Site(runner.depth)], lambda _, state: state.flatten(0, 1)[pooled])[0]

    # Each text is read alone, since some models attend in both directions only when there is no padding.
    plain, shared = torch.cat([states([window]) for window in windows]), states(_merged(windows, sys.maxsize))
    return bool(((plain - shared).norm(dim=1) <= 1e-4 * plain.norm(dim=1)).all())
