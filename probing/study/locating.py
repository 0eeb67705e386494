"""The part of a study that looks at the disk: finding treebanks in a UD folder, and their languages."""

import os
from pathlib import Path

from probing.corpus.languages import find_language, language_code
from probing.corpus.releases import Release
from probing.corpus.sources import SAMPLE, find_files, is_named_treebank
from probing.errors import DimprobeError
from probing.settings import CorpusSettings
from probing.study.entries import TreebankEntry


def locate(entry: TreebankEntry, ud_folder: str | None, *, needs_language: bool) -> TreebankEntry:
    """The entry with its place and language filled in, or with the reason to skip it."""
    if ud_folder and not entry.skip and (release := Release.parse(entry.treebank)):
        entry = _look_in(_existing_folder(ud_folder), entry, release)
    if needs_language and not entry.skip:
        return entry.model_copy(update={"language": _language(entry)})
    return entry


def _existing_folder(text: str) -> Path:
    folder = os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise DimprobeError(
            f"{text} is not a folder. Give the one that holds UD_English-EWT and the like.", field="ud_folder"
        )
    return Path(folder).absolute()


def _look_in(folder: Path, entry: TreebankEntry, release: Release) -> TreebankEntry:
    names = [f"{release.repository}-r{release.number}", release.repository]
    language, _, part = release.repository.removeprefix("UD_").partition("-")
    # The 2.1 bundle calls each language's first treebank by the language alone.
    if (known := find_language(language)) and known.treebank == part:
        names.append(f"UD_{language}")
    found = next((folder / name for name in names if os.path.isdir(folder / name)), None)  # noqa: PTH112
    if found is None:
        return entry.model_copy(update={"skip": f"{folder} has no {' or '.join(names[1:])}"})
    # Dealing a test set into three splits would run, but would not be the treebank that was named.
    if not any(found.glob("*train*.conllu*")):
        return entry.model_copy(update={"skip": f"{found} has no train split"})
    return entry.model_copy(update={"treebank": str(found)})


def _language(entry: TreebankEntry) -> str:
    if entry.language:
        code = language_code(entry.language, [])
    elif entry.treebank == SAMPLE:
        code = "en"
    elif is_named_treebank(entry.treebank) and (release := Release.parse(entry.treebank)):
        known = find_language(release.repository.removeprefix("UD_").partition("-")[0])
        code = known.code if known else None
    else:
        files = find_files(CorpusSettings(treebank=entry.treebank))
        code = language_code(None, [path for paths in files.values() for path in paths])
    if code is None:
        raise DimprobeError(
            f"A model is named by {{language}}, but nothing shows the language of {entry.treebank}. "
            f'List it as {{ treebank = "{entry.treebank}", language = "xx" }}.',
            field="treebanks",
        )
    return code
