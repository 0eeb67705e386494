"""The sample as a treebank's folder, so that it is read like any other."""

import hashlib
from functools import cache
from pathlib import Path

from probing.data.remote.releases import stored_folder
from probing.data.sample.grammar import Grammar, to_conllu
from probing.io.disk import caching, replacing

_SENTENCES = {"train": 400, "dev": 210, "test": 210}


def sample_folder() -> Path:
    """Named by its content, so another version of the grammar never finds these files."""
    content = b"".join(_generate().values())
    folder = stored_folder(f"sample-{hashlib.sha256(content).hexdigest()[:12]}")
    if not folder.is_dir():
        with caching(folder), replacing(folder) as draft:
            draft.mkdir()
            for name, text in _generate().items():
                (draft / name).write_bytes(text)
    return folder


@cache
def _generate() -> dict[str, bytes]:
    files = {}
    for seed, (split, size) in enumerate(_SENTENCES.items()):
        grammar = Grammar(seed)
        sentences = (to_conllu(grammar.sentence(), f"generated-{split}-{n}") for n in range(1, size + 1))
        files[f"en_sample-ud-{split}.conllu"] = "".join(sentences).encode()
    return files
