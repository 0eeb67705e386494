"""The runner and the stream know nothing of text: images go through them with classes of their own."""

from dataclasses import dataclass

import numpy as np
import torch
import transformers

from probing.data.inputs import Inputs
from probing.encoders.encoder import Site, Store
from probing.encoders.hf.preprocessing import Piece, Window
from probing.encoders.hf.runner import Runner
from probing.encoders.hf.streaming import Stream
from probing.progress import no_progress

POSITIONS = 1 + 4  # The class token, and four patches.


@dataclass(frozen=True)
class Images(Inputs):
    pixels: torch.Tensor
    starts: np.ndarray
    wanted: None = None
    digest = "images"

    def take(self, inputs):
        return Images(self.pixels[inputs], np.arange(len(inputs) + 1))

    def preview(self, example):
        return f"image {example}"


class ImageCollator:
    def collate(self, inputs, side="right"):
        return {"pixel_values": torch.stack(list(inputs))}

    def sample(self, padding=0, filler=0):
        return self.collate(torch.linspace(0, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8))

    def shape_of(self, keywords):
        return len(keywords["pixel_values"]), POSITIONS


@dataclass
class Patches:
    inputs: Images

    def costs(self):
        return np.full(self.inputs.input_count, POSITIONS)

    def windows(self, inputs):
        return [Window(self.inputs.pixels[at], POSITIONS, [Piece(at, 1, POSITIONS, 4)]) for at in inputs]

    def has_vector(self):
        return np.ones(len(self.inputs), bool)

    def notes(self):
        return []


def test_a_vision_transformer_gives_the_mean_of_its_patches_states():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **shape)).eval()
    images = Images(torch.randn(30, 3, 8, 8), np.arange(31))
    with torch.no_grad():
        expected = model(images.pixels, output_hidden_states=True).hidden_states[1][:, 1:].mean(1)

    runner = Runner(model, 2, ImageCollator())
    stream = Stream("ViT", runner, Patches(images), [Site(1)], "mean", "float32", may_overlap=False)
    np.testing.assert_allclose(stream.encode(Store(), no_progress).at[Site(1)], expected, atol=1e-5)
