"""From a change at a site straight to the logits, past every later block."""

import re
import zipfile
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from probing.encoders.encoder import Site
from probing.encoders.hf.anatomy import block_lists, branch_end, projection
from probing.encoders.hf.hub import shards
from probing.encoders.hf.runner import Runner

_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|decoder|vocab_projector)\.weight|(output|head)\.weight")


def at_the_head(runner: Runner, site: Site, changes: Tensor, norm: nn.Module | None) -> Tensor | None:
    """What these changes to the site's state add to the head's input, each up to a positive factor."""
    stack, kind = runner.stack, site.component
    steps: list[nn.Module] = []
    if site.sae and not site.sae.reconstructs:
        pass  # A transcoder writes what the MLP would have.
    elif ":" in kind:
        return None
    elif kind in ("mlp", "attention"):
        block = next(iter(block_lists(stack, runner.depth).values()))[site.layer - 1]
        steps += dict.fromkeys([projection(stack, block, kind), branch_end(stack, block, kind)])
    if norm and site != Site(runner.depth):  # The last residual is read after the final norm.
        steps.append(norm)
    for step in steps:
        # Taking away what 0 gives leaves out a bias. A norm then only centres, scales and applies its gain.
        inputs = torch.cat([changes, torch.zeros_like(changes[:1])])
        outputs = step(inputs.to(next(step.parameters(), stack.get_input_embeddings().weight)))
        changes = (outputs[:-1] - outputs[-1]).float()
    return changes


def stored_unembedding(weights: Path) -> Tensor | None:
    """The head's matrix alone, from a checkpoint's files."""
    for file in (weights.with_name(name) for name in shards(weights)):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                if name := next(filter(_HEAD.fullmatch, tensors.keys()), None):
                    return tensors.get_tensor(name)
        else:
            pickled = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            if name := next(filter(_HEAD.fullmatch, pickled), None):
                return pickled[name]
    return None


def final_norm(runner: Runner) -> nn.Module | None:
    """The last to run, which is not the last that every model lists."""
    run: list[nn.Module] = []
    with runner.one_pass_at_a_time, ExitStack() as hooks:
        for module in runner.stack.modules():
            if type(module).__name__.endswith("Norm"):
                hooks.enter_context(module.register_forward_pre_hook(lambda norm, _: run.append(norm)))
        runner.sample_output()
    return run[-1] if run else None
