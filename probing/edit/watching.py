"""Following a monitor's score while a caller's own model writes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from probing.edit.generation import first_positions
from probing.edit.steering import editor_for
from probing.encoders.encoder import Layout, Site
from probing.encoders.hf.borrowed import runners_of
from probing.encoders.hf.hooks import replacing_method
from probing.errors import DimprobeError
from probing.outcomes.monitor import Monitor


class LiveScores(Sequence[list[float]]):
    """For each row of the batch, the score of the window that ends at each sub-token that the model has read.

    The newest sub-token gets its score at the next step, when the model reads it.
    """

    def __init__(self, threshold: float, window: int) -> None:
        self.threshold, self._window = threshold, window
        self._added: list[list[float]] = []
        self._scores: list[list[float]] = []

    def __getitem__(self, row: Any) -> Any:
        return self._scores[row]

    def __len__(self) -> int:
        return len(self._scores)

    @property
    def highest(self) -> list[float]:
        """Each row's score so far, as `Monitor.score` would give it."""
        return [max(own, default=0.0) for own in self._scores]

    @property
    def flagged(self) -> list[bool]:
        return [score > self.threshold for score in self.highest]

    def restart(self, rows: int) -> None:
        self._added, self._scores = [[] for _ in range(rows)], [[] for _ in range(rows)]

    def extend(self, added: Tensor, counts: Tensor) -> None:
        """Take what each sub-token of a pass adds, wherever it `counts`. Both are (rows, positions)."""
        for own, scores, new, mask in zip(
            self._added, self._scores, added.tolist(), counts.tolist(), strict=True
        ):
            for each in compress(new, mask):
                own.append(each)
                scores.append(sum(own[-self._window :]))


@contextmanager
def watching(model: Any, monitor: Monitor, sites: Sequence[Site], *, stop: bool) -> Iterator[LiveScores]:
    twin, runner = runners_of(model)
    layout = Layout.at(sites, monitor.layer_widths, lambda _: str)
    editor = editor_for(twin, layout.widths, monitor.model)
    live = LiveScores(monitor.threshold, monitor.window)
    weights = torch.zeros(layout.width)
    weights[monitor.dimensions] = torch.tensor(monitor.weights)
    ignored, is_chat = torch.tensor(monitor.special_tokens), monitor.text_format.template is not None
    used = [site for site, indices in layout.by_site(monitor.dimensions).items() if indices]
    parts: list[Tensor] = []
    tokens = counts = torch.zeros(0)  # Of the latest pass.

    def note_tokens(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal tokens, counts
        if (given := args[0] if args else kwargs.get("input_ids")) is None:
            raise DimprobeError(
                "A monitor needs to see the tokens. Give the model input_ids, not inputs_embeds."
            )
        tokens = given.cpu()
        counts = ~torch.isin(tokens, ignored)
        if (first := first_positions(args, kwargs)) is not None:
            live.restart(len(tokens))
            # A chat's prompt is mostly its template, so only the reply is watched.
            counts &= ~first.cpu() & (not is_chat)

    def read(site: Site, own: Tensor, state: Tensor) -> Tensor:
        parts.append((editor.read(site, state.detach().flatten(0, 1)) @ own.to(state.device)).cpu())
        if len(parts) == len(used):
            live.extend(torch.stack(parts).sum(0).view(counts.shape) - monitor.offset, counts)
            parts.clear()
        return state

    def after_step(written: Tensor, *_: Any, **__: Any) -> Tensor:
        """A stopping criterion. The model must just have read what comes before each row's newest sub-token."""
        if not torch.equal(written[:, -1 - tokens.shape[-1] : -1].cpu(), tokens):
            raise DimprobeError(
                "A monitor follows one text for each row, and this way of generating tries several. Leave out "
                "num_beams and any assistant, or score the finished texts."
            )
        return torch.tensor([stop and each for each in live.flagged], device=written.device)

    def generate(plain: Any, *args: Any, stopping_criteria: Any = None, **options: Any) -> Any:
        criteria = StoppingCriteriaList([*(stopping_criteria or ()), after_step])
        # Without a cache, every step would look like a new prompt.
        return plain(*args, stopping_criteria=criteria, **options | {"use_cache": True})

    with ExitStack() as edits:
        # A compiled model would run a graph that was traced without the hooks.
        edits.enter_context(torch.compiler.set_stance("force_eager"))
        edits.enter_context(runner.stack.register_forward_pre_hook(note_tokens, with_kwargs=True))
        edits.enter_context(
            runner.editing({site: partial(read, site, weights[layout.columns(site)]) for site in used})
        )
        if hasattr(model, "generate"):
            edits.enter_context(replacing_method(model, "generate", partial(generate, model.generate)))
        yield live
