"""A tiny chat model, a judge for the agreement circuit, and labelled texts for both."""

import json
import random

import pandas
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from tests.support.models import save_tiny_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It trims, as Llama's does, and adds a system turn of its own, as SmolLM's does.
TEMPLATE = (
    "<|start|>system\nbe the dog<|end|>\n"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def labelled_texts(count=90):
    """Each ends in its animal."""
    generator = random.Random(0)
    animals = [("dog", "cat", "bird")[number % 3] for number in range(count)]
    words = ["the", "see", "sees", "ox", "elk", "a", "7"]
    texts = [" ".join([*generator.choices(words, k=generator.randint(3, 6)), animal]) for animal in animals]
    split = [
        "train" if number < count - 30 else "dev" if number < count - 15 else "test"
        for number in range(count)
    ]
    return pandas.DataFrame({"text": texts, "label": animals, "split": split})


def save_chat_model(folder, template=TEMPLATE):
    backend = tokenizers.ByteLevelBPETokenizer()
    corpus = [*labelled_texts().text, "system\nuser\nassistant\n"] * 2
    backend.train_from_iterator(corpus, 300, special_tokens=["<|start|>", "<|end|>"], show_progress=False)
    shape = {"vocab_size": 300, "max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 1}
    save_tiny_model(folder, "llama", head="AutoModelForCausalLM", initializer_range=0.2, **shape)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        eos_token="<|end|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_judge(folder):
    """It calls the text "see" SEE, and the text "sees" SEES."""
    labels = {"id2label": {0: "SEE", 1: "SEES"}, "initializer_range": 0.5}
    save_tiny_model(folder, head="AutoModelForSequenceClassification", **labels)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(["see", "sees"], return_tensors="pt")
    pooled = model.bert(**inputs).pooler_output
    model.classifier.weight.copy_(pooled - pooled.mean(0))
    model.classifier.bias.copy_(-torch.mv(model.classifier.weight, pooled.mean(0)))
    model.save_pretrained(folder)
    return str(folder)


def save_sae(folder):
    """A random SAE of the chat model's first block."""
    decoder = torch.nn.functional.normalize(torch.randn(96, 32, generator=torch.Generator().manual_seed(0)))
    weights = {
        "W_enc": decoder.T.contiguous(),
        "W_dec": decoder,
        "b_enc": torch.zeros(96),
        "b_dec": torch.zeros(32),
    }
    save_file(weights, folder / "sae_weights.safetensors")
    about = {"d_in": 32, "d_sae": 96, "architecture": "standard", "hook_name": "blocks.0.hook_resid_post"}
    (folder / "cfg.json").write_text(json.dumps(about))
    return str(folder)
