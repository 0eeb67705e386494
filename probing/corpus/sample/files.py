"""The sample as a treebank's folder, so that it is read like any other."""

import hashlib
from functools import cache
from pathlib import Path

from probing.corpus.sample.grammar import Grammar
from probing.corpus.sample.phrases import to_conllu
from probing.corpus.store import create_whole, stored_folder

_SENTENCES = {"train": 400, "dev": 210, "test": 210}


def sample_folder() -> Path:
    """Named by its content, so another version of the grammar never finds these files."""
    content = b"".join(_generate().values())
    folder = stored_folder(f"sample-{hashlib.sha256(content).hexdigest()[:12]}")
    if not folder.is_dir():
        create_whole(folder, _write)
    return folder


def _write(folder: Path) -> None:
    for name, content in _generate().items():
        (folder / name).write_bytes(content)


@cache
def _generate() -> dict[str, bytes]:
    files = {}
    for seed, (split, size) in enumerate(_SENTENCES.items()):
        grammar = Grammar(seed)
        sentences = (to_conllu(grammar.sentence(), f"generated-{split}-{n}") for n in range(1, size + 1))
        files[f"en_sample-ud-{split}.conllu"] = "".join(sentences).encode()
    return files
