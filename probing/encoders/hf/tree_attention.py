"""Attention over a prefix tree, in which each node sees only its ancestors.

A dense mask would cost the square of the tree's size. But in depth-first order, a block of consecutive nodes sees only
itself and the ancestors of its first node. So each block attends to those few keys, as one row of a smaller batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

_LEAST_BLOCK = 16


class Tree(NamedTuple):
    """The nodes of a prefix tree in depth-first order, so that node `i`'s subtree is `i:ends[i]`."""

    tokens: list[int]
    depths: list[int]
    ends: NDArray[np.int64]


class TreeMask(Tensor):
    """Takes the place of a model's attention mask, and takes over where attention uses it.

    Its own values mean nothing. A model that uses them in another way gives wrong states, so check it first.
    """

    ends: Tensor  # (trees, nodes)
    keys: Tensor  # (blocks, keys) indices into the flattened batch
    sees: Tensor  # (blocks, 1, nodes in a block, keys)

    @classmethod
    def of(cls, trees: Sequence[Tree]) -> "TreeMask":
        length, depth = max(len(tree.tokens) for tree in trees), max(max(tree.depths) for tree in trees)
        block = max(_LEAST_BLOCK, depth // 2)
        keys, sees, all_ends = [], [], []
        for row, tree in enumerate(trees):
            # Each node of padding is a tree by itself.
            ends = np.concatenate([tree.ends, np.arange(len(tree.ends), length + block) + 1])
            all_ends.append(ends[:length])
            for first in range(0, length, block):
                queries, ancestors = np.arange(first, first + block), np.flatnonzero(ends[:first] > first)
                own = np.concatenate([queries, ancestors, np.full(depth - len(ancestors), first + block)])
                sees.append(
                    (own <= queries[:, None]) & (queries[:, None] < ends[own.clip(max=len(ends) - 1)])
                )
                keys.append(row * length + own.clip(max=length - 1))
        mask = torch.ones((), dtype=torch.bool).expand(len(trees), 1, length, length).as_subclass(cls)
        mask.keys, mask.sees = torch.from_numpy(np.stack(keys)), torch.from_numpy(np.stack(sees))[:, None]
        mask.ends = torch.from_numpy(np.stack(all_ends))
        return mask

    def _dense(self, device: torch.device) -> Tensor:
        """Whether each query sees each key: (trees, 1, nodes, nodes)."""
        ends = self.ends = self.ends.to(device, non_blocking=True)
        node = torch.arange(ends.shape[1], device=device)
        return (node <= node[:, None]) & (node[:, None] < ends[:, None, None])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is scaled_dot_product_attention:
            return cls._attend(*args, **kwargs)
        if function is Tensor.add and isinstance(args[1], cls):  # Eager attention, as Gemma 2's.
            return args[0].masked_fill(~args[1]._dense(args[0].device), torch.finfo(args[0].dtype).min)
        if function is Tensor.to:  # Only its attributes need ever be on a GPU.
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @staticmethod
    def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: "TreeMask", **options: Any) -> Tensor:
        """The query, the key and the value are (trees, heads, nodes, width)."""
        keys = attn_mask.keys = attn_mask.keys.to(query.device, non_blocking=True)
        sees = attn_mask.sees = attn_mask.sees.to(query.device, non_blocking=True)
        trees, heads, length, width = query.shape
        block = sees.shape[2]
        queries = pad(query.transpose(1, 2), (0, 0, 0, 0, 0, -length % block)).reshape(
            -1, block, heads, width
        )
        gathered = (
            each.transpose(1, 2).flatten(0, 1).index_select(0, keys.flatten()).unflatten(0, keys.shape)
            for each in (key, value)
        )
        query, key, value = (each.transpose(1, 2) for each in (queries, *gathered))
        output = scaled_dot_product_attention(query, key, value, sees, **options).transpose(1, 2)
        return output.reshape(trees, -1, heads, output.shape[-1])[:, :length].transpose(1, 2)
