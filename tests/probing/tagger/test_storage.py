import json
import shutil

import pytest
import torch

from probing.errors import DimprobeError
from probing.tagger.network import load_tagger


def edit_card(change):
    def edit(folder):
        card = json.loads((folder / "tagger.json").read_text())
        change(card)
        (folder / "tagger.json").write_text(json.dumps(card))

    return edit


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


DAMAGE = {
    "no folder": (shutil.rmtree, "No trained tagger at"),
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is damaged"),
    "cut weights": (edit_bytes("model.safetensors", lambda data: data[:999]), "checksum"),
    "one wrong bit": (
        edit_bytes("model.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        "checksum",
    ),
    "cut card": (edit_bytes("tagger.json", lambda data: data[:99]), "tagger.json is damaged: it is not JSON"),
    "another file": (edit_bytes("tagger.json", lambda _: b"[]"), "damaged: the top level"),
    "newer format": (edit_card(lambda card: card.update(format_version=3)), "version 3.*Upgrade dimprobe"),
    "lost field": (edit_card(lambda card: card.pop("vocabulary")), "damaged: vocabulary: Field required"),
    "lost value": (edit_card(lambda card: card["vocabulary"]["categories"]["Case"].pop()), "Case=Nom"),
    "other width": (
        edit_card(lambda card: card["design"].update(lstm_width=5)),
        "does not describe the weights",
    ),
    "lost calibration": (edit_card(lambda card: card["calibration"].pop("Case=Nom")), "lacks Case=Nom"),
    "half an encoder": (edit_card(lambda card: card["design"].update(encoder="gpt2")), "needs both"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_tagger_gets_a_clear_error(toy, tmp_path, damage, message):
    folder = shutil.copytree(toy.folder, tmp_path / "copy")
    damage(folder)
    with pytest.raises(DimprobeError, match=message) as caught:
        load_tagger(folder, torch.device("cpu"), field="labels_from")
    assert caught.value.field == "labels_from"
    assert str(folder) in str(caught.value)
