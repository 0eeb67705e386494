"""The one way to change a model at addresses. Patching, ablation and steering differ only in the edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probing.encoders.encoder import Layout, Site
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.runner import Runner
from probing.stats.intervals import Floats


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

    def slopes(self, site: Site, states: Tensor, gradients: Tensor) -> Tensor:
        """The gradient by the site's dimensions, from that by the model's state there. Both are by token."""
        if not (sae := self._dictionaries.get(site)):
            return gradients.float()
        features = torch.arange(sae.width, device=self._runner.device)
        with torch.enable_grad():
            changes = torch.zeros(len(states), sae.width, device=features.device, requires_grad=True)
            decoded = sae.decode_change(changes, features, sae.prepared(states))
            return torch.autograd.grad(decoded, changes, gradients.to(decoded))[0]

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


@dataclass(frozen=True)
class Units:
    """What is ranked and patched whole: dimensions, or attention heads."""

    layout: Layout
    """The layout that numbers and names the units."""
    owners: NDArray[np.int64]  # (dimensions,) the unit of each

    @classmethod
    def dimensions_of(cls, layout: Layout) -> "Units":
        return cls(layout, np.arange(layout.width))

    @classmethod
    def heads_of(cls, layout: Layout, runner: Runner) -> "Units":
        counts = {site: width // runner.head_width(site) for site, width in layout.widths.items()}
        widths = [layout.widths[site] // count for site, count in counts.items() for _ in range(count)]
        heads = Layout(counts, lambda site: f"L{site.layer}.head{{}}".format)
        return cls(heads, np.repeat(np.arange(heads.width), widths))

    def dimensions(self, units: Sequence[int]) -> list[int]:
        return np.flatnonzero(np.isin(self.owners, units)).tolist()

    def holding(self, dimensions: Sequence[int]) -> list[int]:
        """The units that hold these dimensions, in order of first appearance."""
        return list(dict.fromkeys(self.owners[list(dimensions)].tolist()))

    def totals(self, by_dimension: Floats) -> Floats:
        return np.bincount(self.owners, by_dimension).astype(np.float64)
