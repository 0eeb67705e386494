"""A trained tagger on disk: `tagger.json` beside `model.safetensors`."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from probing.tagger.card import damaged, read_card, write_card
from probing.tagger.model import Tagger
from probing.tagger.records import CARD_FILE, WEIGHTS_FILE, TaggerCard


def copy_weights(tagger: Tagger) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tagger.state_dict().items()}


def save_tagger(tagger: Tagger, folder: Path) -> None:
    weights = safetensors.torch.save(copy_weights(tagger))
    card = TaggerCard(**dict(tagger.blueprint), weights_sha256=hashlib.sha256(weights).hexdigest())
    (folder / WEIGHTS_FILE).write_bytes(weights)
    write_card(card, folder)


def load_tagger(folder: Path, device: torch.device, *, field: str = "tagger") -> Tagger:
    """`field` is the request field that named the folder."""
    card = read_card(folder, field=field)
    path = folder / WEIGHTS_FILE
    try:
        weights = path.read_bytes()
    except OSError as error:
        raise damaged(path, f"it cannot be read ({error.strerror})", field) from None
    if hashlib.sha256(weights).hexdigest() != card.weights_sha256:
        raise damaged(path, f"its checksum is not the one in {CARD_FILE}", field)
    tagger = Tagger(card)
    try:
        tagger.load_state_dict(safetensors.torch.load(weights))
    except (RuntimeError, SafetensorError):
        raise damaged(
            folder / CARD_FILE, f"it does not describe the weights in {WEIGHTS_FILE}", field
        ) from None
    return tagger.to(device).eval()
