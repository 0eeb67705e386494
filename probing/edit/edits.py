"""The one way to change a model at addresses. Patching, interventions and steering differ only in the edit."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from probing.encoders.encoder import Site
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.runner import Runner


@dataclass(frozen=True)
class Edit:
    """To set is x ← x + strength · (values − x), and to add is x ← x + strength · values.

    `values` and `strength` broadcast against the edited tokens' dimensions. Vectors therefore suit a pass of any
    shape, such as one step of generation.
    """

    how: Literal["set", "add"]
    dimensions: Sequence[int] | None
    """Numbered as in the sites' `Layout`. None means all."""
    values: Tensor
    strength: Tensor | float = 1.0
    where: Any = ...
    """The tokens to edit: an index into (inputs, tokens), or a function from a pass's state to one."""


class Editor:
    """Reads and edits the dimensions of some sites, which ascend by layer. An SAE's dimensions are its features."""

    def __init__(self, runner: Runner, sites: Sequence[Site]) -> None:
        self._runner, widths = runner, runner.widths(sites)
        self._dictionaries = runner.dictionaries(sites)
        self.widths = widths | {site: each.width for site, each in self._dictionaries.items()}

    def read(self, site: Site, states: Tensor) -> Tensor:
        """The site's dimensions in float32, from (tokens, the model's width there)."""
        sae = self._dictionaries.get(site)
        return sae.encode(sae.prepared(states)).to_dense() if sae else states.float()

    def applying(self, edit: Edit) -> AbstractContextManager[None]:
        """While this lasts, every pass of the model is edited."""
        return self._runner.editing(self.hooks(edit))

    def hooks(self, edit: Edit) -> Hooks:
        hooks: dict[Site, Callable[[Tensor], Tensor]] = {}
        start, device = 0, self._runner.device
        chosen = None if edit.dimensions is None else torch.tensor(edit.dimensions, dtype=torch.long)
        for site, width in self.widths.items():
            columns: Any = slice(start, start + width)
            indices = torch.arange(width)
            if chosen is not None:
                columns = ((start <= chosen) & (chosen < start + width)).nonzero()[:, 0]
                indices = chosen[columns] - start
            if len(indices):
                own = (torch.as_tensor(each) for each in (edit.values, edit.strength))
                parts = ((each[..., columns] if each.ndim else each).to(device).float() for each in own)
                hooks[site] = partial(self._edited, edit, site, indices.to(device), *parts)
            start += width
        return hooks

    def _edited(
        self, edit: Edit, site: Site, indices: Tensor, values: Tensor, strength: Tensor, state: Tensor
    ) -> Tensor:
        where = edit.where(state) if callable(edit.where) else edit.where
        chosen = state[where]
        states = chosen.flatten(0, -2).to(indices.device, torch.float32)
        if edit.how == "set":
            values = values - self.read(site, states).index_select(1, indices).view(*chosen.shape[:-1], -1)
        changes = (strength * values).expand(*chosen.shape[:-1], len(indices)).flatten(0, -2)
        if sae := self._dictionaries.get(site):
            # Only the change is decoded, so the state keeps what the SAE fails to reconstruct.
            states = states + sae.decode_change(changes, indices, sae.prepared(states))
        else:
            states = states.index_add(1, indices, changes)
        state = state.clone()
        state[where] = states.view_as(chosen).to(state)
        return state
