"""Tiny random models of pictures and sound, and generated files for them to read."""

import numpy as np
import pandas
import soundfile
import torch
import transformers
from PIL import Image

BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
PATCHES = {**BLOCKS, "image_size": 32, "patch_size": 8}
WAVES = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WHISPER = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 100}
SHAPES = {
    "vit": {**PATCHES, "intermediate_size": 64},
    "dinov2": {**PATCHES, "mlp_ratio": 2},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "wav2vec2": {**BLOCKS, **WAVES, "intermediate_size": 64},
    "whisper": {**WHISPER, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 64},
}
COLOURS, PITCHES = {"red": (200, 60, 60), "green": (60, 200, 60)}, {"low": 300, "high": 1500}


def processor_for(family):
    if family == "whisper":
        return transformers.WhisperFeatureExtractor(chunk_length=2)
    if family == "wav2vec2":
        return transformers.Wav2Vec2FeatureExtractor()
    return transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})


def save_media_model(folder, family, head="AutoModel", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPES[family] | overrides)
    getattr(transformers, head).from_config(config).save_pretrained(folder)
    processor_for(family).save_pretrained(folder)
    return str(folder)


def picture(colour, seed):
    noise = np.random.default_rng(seed).normal(0, 20, (40, 48, 3))
    return Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype(np.uint8))


def tone(pitch, seconds, seed, rate=16_000):
    times, generator = np.arange(int(seconds * rate)) / rate, np.random.default_rng(seed)
    waves = (np.sin(2 * np.pi * PITCHES[pitch] * generator.uniform(0.9, 1.1) * times) for _ in range(3))
    return (0.2 * sum(waves)).astype(np.float32)


def save_pictures(folder, count=20):
    """A folder for each colour."""
    for number, colour in enumerate(COLOURS):
        (folder / colour).mkdir(parents=True)
        for each in range(count):
            picture(colour, 100 * number + each).save(folder / colour / f"{each:02}.png")
    return folder


def save_recordings(folder, count=40):
    """Tones of several lengths, with a metadata.csv."""
    folder.mkdir(parents=True)
    rows = [{"file_name": f"{number}.wav", "pitch": list(PITCHES)[number % 2]} for number in range(count)]
    for number, row in enumerate(rows):
        soundfile.write(
            folder / row["file_name"], tone(row["pitch"], 0.3 + number / 97, number), 16_000, "FLOAT"
        )
    pandas.DataFrame(rows).to_csv(folder / "metadata.csv", index=False)
    return folder
