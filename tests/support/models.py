"""Models for tests: tiny random ones that need no download, and a fastText model trained on the spot."""

import random
import string

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PYTHIA = "EleutherAI/pythia-70m"
WHOLE_WORDS = ["the", "dog", "dogs", "cat", "cats", "sees", "see", "bird", "birds"]
SENTENCES = [
    ["the", "dog", "sees", "the", "giraffes"],
    ["cats", "see"],
    ["a", "bird", "sees", "unusual", "birds", "and", "the", "dogs"],
    ["zebras"],
]


def save_tiny_tokenizer(folder):
    """WordPiece over `WHOLE_WORDS`. Any other word is spelt a letter at a time."""
    from transformers import BertTokenizer

    letters = string.ascii_lowercase + string.digits
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *WHOLE_WORDS,
        *letters,
        *(f"##{c}" for c in letters),
    ]
    BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    return len(tokens)


def save_tiny_model(folder, model_type="bert", *, head="AutoModel", seed=0, **overrides):
    """A random model with 3 blocks, 32 dimensions and 64 positions. Returns the folder as a model's name."""
    import torch
    import transformers

    shape = {
        "vocab_size": save_tiny_tokenizer(folder),
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "max_position_embeddings": 64,
        "pad_token_id": 0,
        "bos_token_id": 2,
        "eos_token_id": 3,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **shape | overrides)
    getattr(transformers, head).from_config(config).save_pretrained(folder)
    return str(folder)


def random_sentences(count, *, seed=0, longest=12):
    generator = random.Random(seed)
    words = [*WHOLE_WORDS, "ox", "elk", "lynx", "7"]
    return [generator.choices(words, k=generator.randint(1, longest)) for _ in range(count)]


def word_vectors(embedding, layer):
    """(words, width), whatever the rows."""
    return next(
        np.asarray(rows.toarray() if site.sae else rows)
        for site, rows in embedding.at.items()
        if site.layer == layer
    )[embedding.row_of_span]


def train_fasttext(sentences, folder, *, width=20, epochs=1, **options):
    """A small `.bin` model of these sentences. Returns its path."""
    import fasttext

    text = folder / "fasttext-input.txt"
    text.write_text("".join(" ".join(sentence) + "\n" for sentence in sentences), encoding="utf-8")
    defaults = {"dim": width, "epoch": epochs, "minCount": 1, "bucket": 5000, "thread": 1, "verbose": 0}
    fasttext.train_unsupervised(str(text), **defaults | options).save_model(str(folder / "vectors.bin"))
    return folder / "vectors.bin"
