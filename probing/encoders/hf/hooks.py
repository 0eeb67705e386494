"""Where a model keeps its blocks, neurons and heads, and attaching a function that sees or replaces its state there."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from probing.encoders.encoder import Site
from probing.errors import DimprobeError

# Within a block: the projection whose input is the neurons, and the one whose input is the heads' outputs.
_PROJECTIONS = {
    "mlp": re.compile(
        r"(mlp|feed_forward)\.(down_proj|c_proj|dense_4h_to_h|fc_out|fc2|Wo|output_dense|weights_out)"
        r"|output\.dense|ffn\.lin2|fc2"
        r"|layer\.\d\.DenseReluDense\.wo"
    ),
    "attention": re.compile(
        r"(self_attn|self_attention|attention|attn|linear_attn)(\.(attn|attention|output))?"
        r"\.(o_proj|out_proj|c_proj|dense|out_lin|Wo|o)"
        r"|layer\.0\.SelfAttention\.o"
    ),
}
_BRANCH_OF = {"residual_mid": "attention", "attention_output": "attention", "mlp_output": "mlp"}
_MOST_LISTED, _MOST_COMPARED = 40, 2**17
# How far the branches' sum may be from a block's change, by rounding.
_SUM_ERROR = 0.02


def block_lists(stack: nn.Module, depth: int) -> dict[str, nn.ModuleList]:
    """The module lists that could be the model's blocks, by their paths."""
    return {
        path: each
        for path, each in stack.named_modules()
        if isinstance(each, nn.ModuleList) and len(each) == depth
    }


def projection(stack: nn.Module, block: nn.Module | None, branch: str) -> nn.Module:
    for path, module in block.named_modules() if block else ():
        if _PROJECTIONS[branch].fullmatch(path):
            return module
    raise DimprobeError(
        f"dimprobe does not know where a {type(stack).__name__} keeps its {branch} site. Name a module, as "
        f"module:PATH. {_listing(stack)}",
        field="site",
    )


def has_mlp(block: nn.Module) -> bool:
    return any(_PROJECTIONS["mlp"].fullmatch(path) for path, _ in block.named_modules())


def head_width(stack: Any, depth: int, layer: int) -> int:
    """The width of one head's output, read from the modules. The configuration misleads for Gemma 4 and DeepSeek."""
    blocks = next(iter(block_lists(stack, depth).values()), None)
    module: Any = projection(stack, blocks[layer - 1] if blocks else None, "attention")
    width = module.nx if hasattr(module, "nx") else module.in_features  # GPT-2 has a linear layer of its own.
    attention = next(each for each in stack.modules() if module in each.children())
    # In a hybrid, linear attention has its own number of heads.
    heads = getattr(attention, "num_v_heads", None) or getattr(attention, "num_heads", None)
    return width // (heads or stack.config.num_attention_heads)


def site_notes(stack: nn.Module, component: str) -> list[str]:
    """What a site leaves out that its name would suggest it holds."""
    has_experts = any(path.endswith(".experts") for path, _ in stack.named_modules())
    note = (
        "This model also routes tokens to experts. The site mlp holds only the neurons that every token passes, "
        "and none of the experts'. For those, add --site experts."
    )
    return [note] if component == "mlp" and has_experts else []


def own_path(stack: nn.Module, path: str) -> str:
    """A module's path within the stack.

    People copy `transformer.h.3` from the whole model, where the stack has `h.3`.
    """
    paths, parts = dict(stack.named_modules()), path.split(".")
    if path == "hook_embed":  # TransformerLens's name for the token embeddings of any model.
        embeddings = cast(Any, stack).get_input_embeddings()
        return next(name for name, module in paths.items() if module is embeddings)
    for skipped in range(len(parts)):
        if (rest := ".".join(parts[skipped:])) in paths:
            return rest
        if parts[skipped].isdigit() or parts[min(skipped + 1, len(parts) - 1)].isdigit():
            break
    raise DimprobeError(f"A {type(stack).__name__} has no module {path}. {_listing(stack)}", field="site")


def layer_of(stack: nn.Module, depth: int, path: str) -> int:
    """The layer of the block that holds the module.

    It is 0 for a module below the blocks, and `depth` for one above.
    """
    path, order = own_path(stack, path), [path for path, _ in stack.named_modules()]
    blocks = next(iter(block_lists(stack, depth)), None)
    if blocks and path.startswith(f"{blocks}."):
        return int(path.removeprefix(f"{blocks}.").partition(".")[0]) + 1
    return (
        depth if blocks and (order.index(path) > order.index(blocks) or blocks.startswith(f"{path}.")) else 0
    )


def _listing(stack: nn.Module) -> str:
    paths = (
        path
        for path, module in stack.named_modules()
        if path and not isinstance(module, nn.Dropout | nn.ModuleList)
    )
    shown = list(dict.fromkeys(re.sub(r"\.\d+", ".*", path, count=1) for path in paths))
    more = f", and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return f"With * for a block's number from 0, its modules are: {', '.join(shown[:_MOST_LISTED])}{more}."


Hooks = Mapping[Site, Callable[[Tensor], Tensor]]
"""For each site, a function from its state, (inputs, positions, width), to the state that the model goes on with."""


@dataclass(frozen=True)
class Branches:
    """How a block's two branches, attention and the MLP, join the residual stream."""

    ends: Mapping[str, nn.Module]
    """For each branch that is known, its last module: its projection, or a norm that follows that."""
    scale: float | None
    """What their outputs are multiplied by. None if the block is no such sum, as BERT's is not."""

    @classmethod
    def measure(cls, blocks: nn.ModuleList, run: Callable[[], object]) -> list[Self]:
        """Each block's, found by watching one pass, since each family has its own names for the norms."""
        seen: dict[nn.Module, tuple[Tensor, ...]] = {}

        def note(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            given = args[0] if args else kwargs.get("hidden_states")
            returned = output[0] if isinstance(output, tuple | list) else output
            if isinstance(given, Tensor) and isinstance(returned, Tensor):
                seen[module] = tuple(
                    each.flatten()[:_MOST_COMPARED].cpu().double() for each in (given, returned)
                )

        with ExitStack() as handles:
            for module in blocks.modules():
                handles.enter_context(module.register_forward_hook(note, with_kwargs=True))
            run()
        return [cls._of(block, seen) for block in blocks]

    @classmethod
    def _of(cls, block: nn.Module, seen: Mapping[nn.Module, tuple[Tensor, ...]]) -> Self:
        """`seen` has each module's input and output."""
        norms = [
            module for module in block.modules() if module in seen and type(module).__name__.endswith("Norm")
        ]
        ends = {}
        for branch, pattern in _PROJECTIONS.items():
            if end := next(
                (each for path, each in block.named_modules() if pattern.fullmatch(path) and each in seen),
                None,
            ):
                ends[branch] = next((norm for norm in norms if torch.equal(seen[norm][0], seen[end][1])), end)
        # A mixture of experts has no one projection, and so no sum to check.
        if (
            len(ends) < len(_PROJECTIONS)
            or len({seen[each][1].shape for each in (block, *ends.values())}) > 1
        ):
            return cls(ends, getattr(block, "residual_multiplier", 1.0))
        change, added = seen[block][1] - seen[block][0], seen[ends["mlp"]][1] + seen[ends["attention"]][1]
        scale = float(added @ change / (added @ added))
        fits = (change - scale * added).norm() <= _SUM_ERROR * change.norm()
        return cls(ends, (1.0 if abs(scale - 1) < _SUM_ERROR else scale) if fits else None)


@dataclass(frozen=True)
class Wiring:
    """Which module each site is. Layer `n`'s residual enters block `n + 1`, and the last follows any final norm."""

    stack: nn.Module
    depth: int
    blocks: nn.ModuleList | None
    """None for a model such as ALBERT, which reuses one block."""
    branches: Sequence[Branches] = ()
    """For each block."""
    pools_last_block: bool = False
    """Whether the stack itself pools its last block for the head, as ResNet does, which an edit must come before."""

    @contextmanager
    def attached(self, hooks: Hooks, shape: list[int]) -> Iterator[None]:
        """Attach the hooks for a `with` block. Whenever one runs, `shape` must hold the pass's (inputs, positions)."""
        with ExitStack() as handles:
            for site, hook in hooks.items():
                module, at_input = self._module_of(site)
                if site.component == "residual_mid":
                    entering: list[Tensor] = []
                    block, _ = self._module_of(Site(site.layer - 1))
                    note = partial(_on_input, partial(noted, entering))
                    handles.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
                    hook = partial(_after_attention, hook, entering)
                scale = self.branches[site.layer - 1].scale if site.component in _BRANCH_OF else None
                if scale and scale != 1:
                    hook = partial(_scaled, hook, scale)
                by_token = partial(by_position, hook, shape)
                handles.enter_context(
                    module.register_forward_pre_hook(partial(_on_input, by_token), with_kwargs=True)
                    if at_input
                    else module.register_forward_hook(partial(_on_output, by_token))
                )
            yield

    @contextmanager
    def only_at(self, positions: Tensor, layer: int, shape: tuple[int, int]) -> Iterator[None]:
        """In this layer's block, the linear layers after attention compute only these positions of the flat batch.

        They give zeros elsewhere. Nothing after attention mixes positions, so the states at these are unchanged.
        """
        block = self.blocks[layer - 1] if self.blocks else None
        last = projection(self.stack, block, "attention")
        modules = list(block.modules()) if block else []
        projection(self.stack, block, "mlp")  # Raises unless the rest of the block is a plain MLP.

        def narrow(_module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].reshape(math.prod(shape), -1)[positions]

        def widen(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
            return (
                output.new_zeros(math.prod(shape), output.shape[-1])
                .index_copy_(0, positions, output)
                .unflatten(0, shape)
            )

        with ExitStack() as handles:
            for module in modules[modules.index(last) :]:
                if isinstance(module, nn.Linear | Conv1D):
                    handles.enter_context(module.register_forward_pre_hook(narrow))
                    handles.enter_context(module.register_forward_hook(widen, prepend=True))
            yield

    def branch_end(self, layer: int, branch: str) -> nn.Module:
        """The module whose output this branch adds to the residual stream."""
        known = projection(self.stack, self.blocks[layer - 1] if self.blocks else None, branch)
        return self.branches[layer - 1].ends.get(branch, known)

    def _module_of(self, site: Site) -> tuple[nn.Module, bool]:
        """The module, and whether the site is its input or its output."""
        kind, _, path = site.component.partition(":")
        if path:
            path = own_path(self.stack, path.replace("*", str(site.layer - 1)))
            return self.stack.get_submodule(path), kind == "input"
        if kind == "residual" and site.layer == self.depth and not (site.sae or self.pools_last_block):
            return self.stack, False
        if kind == "residual":
            if self.blocks is None:
                raise DimprobeError(
                    f"This model does not run its blocks one after another, so only layer {self.depth} can be changed.",
                    field="layers",
                )
            return (self.blocks[-1], False) if site.layer == self.depth else (self.blocks[site.layer], True)
        block = self.blocks[site.layer - 1] if self.blocks else None
        if kind == "residual_mid" and block and self.branches[site.layer - 1].scale is None:
            raise DimprobeError(
                f"The blocks of a {type(self.stack).__name__} do not just add their branches to the residual, so it "
                "has none between them. Name a module, as module:PATH.",
                field="site",
            )
        if kind in _BRANCH_OF:
            return self.branch_end(site.layer, _BRANCH_OF[kind]), False
        return projection(self.stack, block, kind), True


def _on_input(hook: Callable[[Tensor], Tensor], _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if args:
        return (hook(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": hook(kwargs["hidden_states"])}


def _on_output(hook: Callable[[Tensor], Tensor], _module: nn.Module, _args: Any, output: Any) -> Any:
    if isinstance(output, Mapping):
        output.last_hidden_state = hook(output.last_hidden_state)  # type: ignore[attr-defined]
        return output
    return hook(output) if isinstance(output, Tensor) else (hook(output[0]), *output[1:])


def by_position(hook: Callable[[Tensor], Tensor], shape: list[int], state: Tensor) -> Tensor:
    """Show the hook the state as (inputs, positions, width), however the model lays it out."""
    if state.ndim == 2 and len(state) == math.prod(shape):  # OPT flattens the batch for its MLP.
        return hook(state.reshape(*shape, -1)).flatten(0, 1)
    # Gemma 3n has several streams, and computes on the first.
    if state.ndim == 4 and list(state.shape[1:3]) == shape:
        return torch.cat([hook(state[0])[None], state[1:]])
    if state.ndim == 4 and len(state) == shape[0] and state.shape[2] == state.shape[3]:
        # A convolution has its channels first, over a square grid.
        return hook(state.flatten(2).mT).mT.reshape(state.shape)
    return hook(state)


def _scaled(hook: Callable[[Tensor], Tensor], scale: float, output: Tensor) -> Tensor:
    """Show the hook a branch's output as the residual gets it."""
    return hook(output * scale) / scale


def _after_attention(hook: Callable[[Tensor], Tensor], entering: list[Tensor], added: Tensor) -> Tensor:
    """Edit the residual between attention and the MLP. No module outputs it, so the change is added to attention's."""
    state = entering.pop().to(added.device) + added
    return added + (hook(state.clone()) - state)


def noted(states: list[Tensor], state: Tensor) -> Tensor:
    states.append(state)
    return state


@contextmanager
def replacing_method(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get(name)  # Accelerate sets a `forward` on a model that spans GPUs.
    vars(module)[name] = method
    try:
        yield
    finally:
        del vars(module)[name]
        if own:
            vars(module)[name] = own
