"""The only code that calls a model. It owns batching, running out of memory, arithmetic, hooks and gradients."""

import copy
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import Cache
from transformers.utils import logging as transformers_logging

from probing.devices import arithmetic
from probing.encoders.encoder import Site
from probing.encoders.hf import experts
from probing.encoders.hf.hooks import (
    Branches,
    Hooks,
    Wiring,
    block_lists,
    by_position,
    head_width,
    noted,
    replacing_method,
    site_notes,
)
from probing.encoders.hf.products import accelerate
from probing.encoders.sae.dictionary import Dictionary
from probing.errors import DimprobeError

Item = TypeVar("Item")
Found = TypeVar("Found")
Keywords = dict[str, Any]
"""A model's keyword arguments."""

# The relative change in float32 that another shape of batch can make by itself.
_ROUNDING = 2e-5
_HALVES = (torch.bfloat16, torch.float16)
# On a CPU: enough rows to keep each thread's matrix product efficient. More would fall out of the cache.
_BATCH_TOKENS = {"cpu": max(1024, 256 * torch.get_num_threads()), "cuda": 32_768}
# As many tokens of padding as take the time that one more batch would.
_MAX_PADDING = {"cpu": 16, "cuda": 2048}
# A CPU's free memory cannot be read reliably in a container, so its batches get a fixed budget.
_CPU_BATCH_BYTES = 2**31
# What a block holds at once for a token, in residual widths: a gated MLP has three tensors up to 8 wide.
_WIDTHS_IN_A_BLOCK = 32
# With fewer batches than _LEAST_OVERLAPPED, running two at once loses more to waiting than it gains.
_LEAST_OVERLAPPED, _BATCHES_AHEAD = 8, 3


class Collator(Protocol):
    """Turns inputs of one kind, such as lists of token ids, into a model's keyword arguments."""

    is_ragged: ClassVar[bool]
    """Whether inputs differ in size and cannot be padded, so that a batch holds only one."""

    def collate(self, inputs: Sequence[Any], side: str = "right") -> Keywords:
        """One batch, padded on that side."""

    def sample(self, padding: int = 0, filler: int = 0) -> Keywords:
        """A small batch with which to examine a model, followed by this many positions of masked `filler`."""

    def shape_of(self, keywords: Keywords) -> tuple[int, int]:
        """The numbers of inputs and of positions that the model's states will have."""


class _DeepEnough(Exception):  # noqa: N818
    """Ends a forward pass early."""


class _InFloat32(TorchFunctionMode):
    """Converts each tensor of half precision as it is used, so that no float32 copy of the model is ever held."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype in _HALVES else tensor

        args, kwargs = tree_map_only(Tensor, widened, (args, kwargs or {}))
        return function(*args, **kwargs)


class Runner:
    """Runs a `stack` of `depth` blocks, or the whole `model` that holds it and a head.

    The modules must be ours to change. Shortcuts are taken only if `is_known`: a caller's own code in the model may
    depend on the shape of its batches.
    """

    def __init__(
        self, stack: Any, depth: int, collator: Collator, model: Any = None, *, is_known: bool = True
    ) -> None:
        self.stack, self.depth, self.collator, self.model = stack, depth, collator, model
        self._reads_text = stack.main_input_name == "input_ids"
        embeddings = next((stack.get_input_embeddings() if self._reads_text else stack).parameters())
        self.device: torch.device = embeddings.device
        self.dtype: torch.dtype = embeddings.dtype
        self._precision, self._is_known = "auto", is_known
        self.one_pass_at_a_time = threading.RLock()  # Hooks belong to the model, not to a call.
        stack.config.use_cache = False
        self._hardware = "cuda" if self.device.type == "cuda" else "cpu"
        self._fitting_tokens = sys.maxsize
        # What has been measured of the model. Copies from `at` share these.
        self._widths: dict[Site, int] = {}
        self._measured: dict[str, bool] = {}
        self._wiring = Wiring(stack, depth, None)
        self._find_blocks()
        accelerate(model or stack, self.sample_output)

    def at(self, precision: str) -> Self:
        """A runner of the same model for one piece of work, which has its own arithmetic and limit on batches.

        Weights in half precision keep their own arithmetic, whatever is asked.
        """
        runner = copy.copy(self)
        runner._precision = precision
        return runner

    def exact(self) -> Self:
        """A runner that computes in float32 even from weights in half precision, slowly."""
        return self.at("exact")

    @property
    def arithmetic(self) -> str:
        """float32, tf32, bfloat16 or float16."""
        if self._precision != "exact" and self.dtype in _HALVES:
            return str(self.dtype).removeprefix("torch.")
        return "float32" if self._precision in ("auto", "exact") else self._precision

    @property
    def is_exact(self) -> bool:
        return self.arithmetic == "float32"

    @contextmanager
    def _computing(self) -> Iterator[None]:
        in_halves = self.dtype in _HALVES
        widening = _InFloat32() if in_halves and self.is_exact else nullcontext()
        with arithmetic("float32" if in_halves else self.arithmetic, self.device), widening:
            yield

    # Batching

    def batch_tokens(self, floats_per_token: int | None = None, most: int | None = None) -> int:
        """How many tokens a batch may have, if each keeps this many floats. By default, those of a plain pass."""
        if self.collator.is_ragged:
            return 1
        floats = floats_per_token or _WIDTHS_IN_A_BLOCK * self.width(Site(self.depth))
        room = _CPU_BATCH_BYTES
        if self._hardware == "cuda":
            torch.cuda.empty_cache()
            room = torch.cuda.mem_get_info(self.device)[0] // 2
        return max(1, min(most or _BATCH_TOKENS[self._hardware], room // (4 * floats)))

    @property
    def max_padding(self) -> int:
        """The padding that is worth putting up with in one batch."""
        return _MAX_PADDING[self._hardware] if self.ignores_padding else 0

    def map(
        self,
        work: "Callable[[Runner, list[Item]], Found]",
        batches: Sequence[list[Item]],
        length: Callable[[Item], int],
        *,
        may_overlap: bool = False,
    ) -> Generator[Found]:
        """What `work` makes of each batch, in order. A batch that runs out of memory comes again in halves.

        With `may_overlap`, a CPU runs two batches at once on half of its threads each, which saves a tenth of the time.
        """
        threads = torch.get_num_threads()
        if not (
            may_overlap and self._hardware == "cpu" and threads % 2 == 0 and len(batches) >= _LEAST_OVERLAPPED
        ):
            for batch in batches:
                yield from self._within_memory(work, batch, length)
            return
        idle = [self, self._twin()]

        def run(batch: list[Item]) -> list[Found]:
            runner = idle.pop()
            try:
                return list(runner._within_memory(work, batch, length))
            finally:
                idle.append(runner)

        with ExitStack() as undo:
            # Both threads change settings of the whole process, so those are put back from here.
            undo.callback(torch.set_num_threads, threads)
            undo.enter_context(arithmetic("float32", self.device))
            pair = ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(threads // 2,))
            undo.callback(pair.shutdown, cancel_futures=True)
            ahead = deque(pair.submit(run, batch) for batch in batches[:_BATCHES_AHEAD])
            for later in range(_BATCHES_AHEAD, _BATCHES_AHEAD + len(batches)):
                ahead.extend(pair.submit(run, batch) for batch in batches[later : later + 1])
                yield from ahead.popleft().result()

    def _within_memory(
        self, work: "Callable[[Runner, list[Item]], Found]", batch: list[Item], length: Callable[[Item], int]
    ) -> Iterator[Found]:
        count, longest = len(batch), max(map(length, batch))
        if count == 1 or count * longest <= self._fitting_tokens:
            try:
                found = work(self, batch)
            except torch.OutOfMemoryError:
                if count == 1:
                    raise DimprobeError(
                        f"The GPU has too little free memory for one input of {longest} sub-tokens. Use precision "
                        "'bfloat16', device 'cpu' or a smaller model.",
                        field="device",
                    ) from None
                self._fitting_tokens = (count + 1) // 2 * longest
            else:
                yield found
                return
        # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
        for half in (batch[: count // 2], batch[count // 2 :]):
            yield from self._within_memory(work, half, length)

    def _twin(self) -> Self:
        """A runner on the same weights with its own modules, and so its own hooks, which can run beside this one."""
        with self.one_pass_at_a_time:
            return self.copy_with(weights_kept(self.stack))

    def copy_with(self, shared: dict[int, Any]) -> Self:
        """A deep copy, except that each object whose id is in `shared` becomes the one given there."""
        return copy.deepcopy(self, {**shared, id(self.one_pass_at_a_time): threading.RLock()})

    # Passes

    def collate(self, inputs: Sequence[Any], side: str = "right") -> Keywords:
        return self._on_device(self.collator.collate(inputs, side))

    @contextmanager
    def editing(self, hooks: Hooks) -> Iterator[None]:
        """While this lasts, the hooks act on every pass, whoever makes it and whatever its shape."""
        shape: list[int] = []

        def note_shape(_module: nn.Module, args: tuple[Any, ...], kwargs: Keywords) -> None:
            shape[:] = self.collator.shape_of(
                kwargs | ({self.stack.main_input_name: args[0]} if args else {})
            )

        with (
            self.one_pass_at_a_time,
            self.stack.register_forward_pre_hook(note_shape, with_kwargs=True),
            experts.attached(self._wiring, hooks, shape),
        ):
            yield

    @torch.inference_mode()
    def read(
        self,
        keywords: Keywords,
        sites: Sequence[Site],
        take: Callable[[Site, Tensor], Found],
        needed: Tensor | None = None,
    ) -> list[Found]:
        """What `take` makes of each site's state, (inputs, positions, width). The pass stops at the deepest site.

        If `take` reads only the `needed` positions of the flattened batch, the deepest block may skip the others.
        """
        taken: dict[Site, Found] = {}

        def keep(site: Site, state: Tensor) -> Tensor:
            taken[site] = take(site, state)
            if len(taken) == len(sites):
                raise _DeepEnough
            return state

        with self._computing():
            if self._wiring.blocks is None and sites[0].component == "residual":
                states = self._reported_states(keywords)
                return [take(site, states[site.layer]) for site in sites]
            narrowing = self._narrowing(sites, keywords, needed)
            with (
                self.editing({site: partial(keep, site) for site in sites}),
                narrowing(),
                suppress(_DeepEnough),
            ):
                self.stack(**self._on_device(keywords))
        return [taken[site] for site in sites]

    def _narrowing(
        self, sites: Sequence[Site], keywords: Keywords, needed: Tensor | None
    ) -> Callable[[], Any]:
        layer, shape = max(site.layer for site in sites), self.collator.shape_of(keywords)
        if needed is None or not layer or 2 * len(needed) > math.prod(shape):
            return nullcontext
        # A module that is named by its path may lie after the blocks, and mix positions.
        if any(":" in site.component for site in sites) or not self.passes(
            "narrowing", Runner._narrowing_changes_nothing
        ):
            return nullcontext
        return partial(self._wiring.only_at, needed.to(self.device, non_blocking=True), layer, shape)

    def _narrowing_changes_nothing(self) -> bool:
        sample = self.collator.sample()
        count, length = self.collator.shape_of(sample)
        last = torch.arange(1, count + 1, device=self.device) * length - 1
        (plain,) = self.read(sample, [Site(self.depth)], _as_it_is)
        # Only the last block is tried, which speaks for the others only if they are built like it.
        if len({tuple(map(type, block.modules())) for block in self._wiring.blocks or ()}) != 1:
            return False
        with self._wiring.only_at(last, self.depth, (count, length)):
            (narrowed,) = self.read(sample, [Site(self.depth)], _as_it_is)
        return _same(plain[:, -1], narrowed[:, -1])

    def logits(
        self, keywords: Keywords, *hooks: Hooks, gradient: bool = False, words: list[int] | None = None
    ) -> Tensor:
        """From the whole model, for the whole vocabulary or only for `words`.

        With `gradient`, they can be differentiated by whatever the hooks brought in.
        """
        with torch.set_grad_enabled(gradient), self._computing(), ExitStack() as edits:
            edits.enter_context(self.one_pass_at_a_time)
            for each in hooks:
                edits.enter_context(self.editing(each))
            head = self.model.get_output_embeddings()
            if words is not None or (
                isinstance(head, nn.Linear) and self.arithmetic in ("bfloat16", "float16")
            ):
                edits.enter_context(replacing_method(head, "forward", partial(_head_in_float32, head, words)))
            return self.model(**keywords).logits

    @torch.no_grad()
    def generate(self, keywords: Keywords, **options: Any) -> Tensor:
        with self.one_pass_at_a_time, self._computing(), quietly():
            return self.model.generate(**keywords, **options)

    @torch.no_grad()
    def cache_after(self, keywords: Keywords) -> Keywords:
        """A causal model's key–value cache after these unpadded inputs, under the keyword by which it takes one."""
        with self.one_pass_at_a_time, self._computing():
            output = self.stack(**keywords, use_cache=True)
        return {name: each for name, each in output.items() if isinstance(each, Cache)}

    def _on_device(self, keywords: Keywords) -> Keywords:
        cast = {} if self._reads_text or self.is_exact else {"dtype": self.dtype}
        return {name: tensor.to(self.device, non_blocking=True, **cast) for name, tensor in keywords.items()}

    # What the model is like

    def sample_output(self, padding: int = 0, filler: int = 0) -> Tensor:
        sample = self.collator.sample(padding, filler)
        return self.at("auto").read(sample, [Site(self.depth)], _as_it_is)[0]

    def passes(self, shortcut: str, check: "Callable[[Runner], bool]") -> bool:
        """Whether a shortcut gives this model's own states. It is checked once, in float32."""
        if shortcut not in self._measured:
            try:
                with self.one_pass_at_a_time, quietly():
                    self._measured[shortcut] = self._is_known and check(self.exact())
            except Exception:  # Models refuse what they do not support in many ways.
                self._measured[shortcut] = False
        return self._measured[shortcut]

    @property
    def ignores_padding(self) -> bool:
        """Whether masked padding leaves the states unchanged. A convolution or a Fourier transform lets it through."""
        if "padding" not in self._measured:
            self._measured["padding"] = self._padding_changes_nothing()
        return self._measured["padding"]

    def _padding_changes_nothing(self) -> bool:
        if {module.is_causal for module in self.stack.modules() if hasattr(module, "is_causal")} == {True}:
            return True  # In a causal model, no token sees the padding after it.
        _, length = self.collator.shape_of(self.collator.sample())
        padded = self.sample_output(padding=4)[:, :length]
        # In half precision, the kernel for another shape rounds differently by as much as a leak.
        other = (
            self.sample_output()
            if padded.dtype == torch.float32
            else self.sample_output(4, filler=4)[:, :length]
        )
        return bool(
            (padded - other).norm() <= max(_ROUNDING, 2 * torch.finfo(other.dtype).eps) * other.norm()
        )

    def head_width(self, site: Site) -> int:
        return head_width(self.stack, self.depth, site.layer)

    def branch_end(self, site: Site) -> nn.Module:
        return self._wiring.branch_end(site.layer, site.component)

    def notes(self, site: Site) -> list[str]:
        return site_notes(self.stack, site.component)

    def width(self, site: Site) -> int:
        return self.widths([site])[site]

    def widths(self, sites: Sequence[Site]) -> dict[Site, int]:
        """The width of the model's own state at each site.

        Raises for a site that does not give one vector per position.
        """
        seen: dict[Site, list[Tensor]] = {site: [] for site in sites if site not in self._widths}
        sample = self.collator.sample()
        if seen and self._wiring.blocks is None and sites[0].component == "residual":
            reported = self._reported_states(sample)
            seen = {site: [reported[site.layer]] for site in seen}
        elif seen:
            with self.editing({site: partial(noted, states) for site, states in seen.items()}):
                self.sample_output()
        count, length = self.collator.shape_of(sample)
        for site, states in seen.items():
            if len(states) != 1 or not self._is_by_position(states[0], (count, length)):
                raise DimprobeError(
                    f"The site {site.component} does not give one vector for each sub-token, once in a pass. For "
                    f"{count} inputs of {length} it gave the shapes {[tuple(state.shape) for state in states]}. "
                    "Name another.",
                    field="site",
                )
            self._widths[site] = states[0].shape[-1]
        return {site: self._widths[site] for site in sites}

    def _is_by_position(self, state: Tensor, shape: tuple[int, int]) -> bool:
        """A model of pictures may have more positions in its lower layers."""
        has_grids = self.stack.main_input_name == "pixel_values"
        return state.ndim == 3 and len(state) == shape[0] and (has_grids or state.shape[1] == shape[1])

    def dictionaries(self, sites: Sequence[Site]) -> dict[Site, Dictionary]:
        """The SAE of each site that has one, loaded onto the model's device."""
        has_layer_norm = any(isinstance(module, nn.LayerNorm) for module in self.stack.modules())
        widths = self.widths([replace(site, columns=None) for site in sites])
        return {
            site: Dictionary(site.sae, width, self.device, has_layer_norm)
            for site, width in widths.items()
            if site.sae
        }

    @torch.inference_mode()
    def _reported_states(self, keywords: Keywords) -> list[Tensor]:
        """The residual at every layer, as transformers' `output_hidden_states` gives it."""
        with self.one_pass_at_a_time:
            output = self.stack(**self._on_device(keywords), output_hidden_states=True)
        shape = self.collator.shape_of(keywords)
        states: list[Tensor] = []
        for state in (*output.hidden_states[:-1], output.last_hidden_state):
            by_position(partial(noted, states), list(shape), state)
        if self._reads_text:  # Longformer and its like pad further by themselves.
            states = [state[:, : shape[1]] for state in states]
        if len(states) != self.depth + 1 or not all(self._is_by_position(state, shape) for state in states):
            raise ValueError("it does not give one vector for each sub-token at each layer")
        return states

    def _find_blocks(self) -> None:
        """A list of blocks is trusted only if hooking it gives the states that the model itself reports."""
        sample, layers = self.collator.sample(), [Site(layer) for layer in range(self.depth + 1)]
        with arithmetic("float32", self.device):
            reported = self._reported_states(sample)
        for blocks in block_lists(self.stack, self.depth).values():
            self._wiring = Wiring(self.stack, self.depth, blocks)
            with suppress(KeyError):
                hooked = self.read(sample, layers, _as_it_is)
                # Mamba and RWKV leave the embeddings out of their report.
                without_embeddings = map(_same, hooked[1:], reported[:-2] + reported[-1:])
                if all(map(_same, hooked, reported)) or all(without_embeddings):
                    branches = Branches.measure(blocks, self.sample_output)
                    is_grid = any(isinstance(each, nn.Conv2d) for each in blocks[-1].modules())
                    self._wiring = replace(self._wiring, branches=branches, pools_last_block=is_grid)
                    return
        self._wiring = Wiring(self.stack, self.depth, None)


def pack(
    items: Iterable[Item],
    length: Callable[[Item], int],
    max_tokens: int,
    max_padding: int = sys.maxsize,
    *,
    rows: Callable[[Item], int] = lambda _: 1,
    load: Callable[[Item], int] = lambda _: 1,
    max_load: int = sys.maxsize,
    in_order: bool = False,
) -> list[list[Item]]:
    """Batches of at most `max_tokens` once padded, of which at most `max_padding` are padding.

    The longest items come first, unless `in_order`. An item takes `rows` rows of the batch, and the `load` of a
    batch's items, by default their number, stays within `max_load`.
    """
    batches: list[list[Item]] = []
    height = longest = real = loaded = 0
    for item in items if in_order else sorted(items, key=length, reverse=True):
        own_rows, own_length, own_load = rows(item), length(item), load(item)
        padded = (height + own_rows) * max(longest, own_length)
        padding = padded - real - own_rows * own_length
        if not batches or padded > max_tokens or padding > max_padding or loaded + own_load > max_load:
            batches.append([])
            height = longest = real = loaded = 0
        batches[-1].append(item)
        height, longest = height + own_rows, max(longest, own_length)
        real, loaded = real + own_rows * own_length, loaded + own_load
    return batches


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' reports and bars."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity(transformers_logging.CRITICAL)
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def weights_kept(model: nn.Module) -> dict[int, Any]:
    """The memo with which `deepcopy` shares a model's weights."""
    return {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}


def _as_it_is(_site: Site, state: Tensor) -> Tensor:
    return state.clone()


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(
        first, second.to(first), rtol=1e-3, atol=1e-4, equal_nan=True
    )


def _head_in_float32(head: nn.Linear, words: list[int] | None, state: Tensor) -> Tensor:
    """In bfloat16 a logit is rounded to 0.125, which is more than most neurons change it by."""
    rows = slice(None) if words is None else words
    with torch.autocast(state.device.type, enabled=False):
        # In blocks, so that no float32 copy of a whole head is held.
        blocks = head.weight[rows].split(2**14)
        logits = torch.cat([state.to(block.device, torch.float32) @ block.float().T for block in blocks], -1)
        return logits if head.bias is None else logits + head.bias[rows]


def keep_freed_memory() -> None:
    """glibc keeps twice the largest block that it has freed, up to 64 MiB, and returns the rest to the system.

    Without this, every layer of every batch faults its activations in anew: a twentieth of a CPU's time.
    """
    np.empty(31 * 2**20, np.uint8)
