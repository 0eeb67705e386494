"""A dataset on the Hugging Face Hub. Only its data files are fetched, so its own code never runs."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import quote

from probing.data.folders import data_in, split_named
from probing.data.lines import MAX_FILE_BYTES
from probing.errors import dataset_error
from probing.io.disk import caching, replacing
from probing.io.environment import cache_folder
from probing.io.hub import Repository
from probing.progress import Progress

_PART = r"\w[\w.-]{0,95}"
_HUB_NAME = re.compile(
    rf"hf:({_PART}/{_PART})((?:/{_PART}){{0,4}})(?:@({_PART}(?:/{_PART}){{0,3}}))?", re.ASCII
)


@dataclass(frozen=True)
class HubDataset:
    repository: str
    subset: str
    """A folder in the repository, or nothing."""
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """`hf:OWNER/NAME`, then perhaps `/SUBSET` and `@REVISION`."""
        found = _HUB_NAME.fullmatch(text)
        return cls(found[1], found[2].lstrip("/"), found[3]) if found else None

    def __str__(self) -> str:
        return f"hf:{Path(self.repository, self.subset)}" + (f"@{self.revision}" if self.revision else "")

    @property
    def url(self) -> str:
        return Repository(self.repository, "dataset").url

    @property
    def folder(self) -> Path:
        return cache_folder() / "datasets-v1" / quote(str(self), safe="")

    def fetch(self, progress: Progress) -> Path:
        """Downloaded once. The folder appears whole or not at all."""
        if self.folder.is_dir():
            return self.folder
        hub = Repository(self.repository, "dataset", self.revision)
        commit, sizes = hub.listing()
        files = self._data_files(list(map(Path, sizes)))
        if (size := sum(sizes[path.as_posix()] for path in files.values())) > MAX_FILE_BYTES:
            raise dataset_error(
                f"{self} has {size / 2**30:.1f} GiB of data, over the limit of 1 GiB. Save a part and give that."
            )
        with caching(self.folder), replacing(self.folder) as draft:
            draft.mkdir()
            for done, (name, path) in enumerate(files.items()):
                progress("downloading the dataset", done, len(files))
                hub.download(path.as_posix(), commit, local_dir=draft.with_name("parts")).rename(draft / name)
        return self.folder

    def _data_files(self, paths: list[Path]) -> dict[str, Path]:
        roots = Path(self.subset), Path("data", self.subset)
        for root in roots:
            if files := data_in(root, paths):
                return files
        # A folder that is named for a split belongs to the subset above it.
        folders = {path.parents[bool(split_named(path.parent.name))] for path in paths}
        below = sorted(folder for folder in folders if set(roots) & set(folder.parents))
        subsets = {folder: files for folder in below if (files := data_in(folder, paths))}
        if len(subsets) == 1:
            return subsets.popitem()[1]
        if not subsets:
            raise dataset_error(
                f"{self} holds no tables, and a dataset's own loading code is never run. See its files at {self.url}."
            )
        raise dataset_error(
            f"{self} has {len(subsets)} subsets, such as {', '.join(map(str, list(subsets)[:12]))}. Name one: "
            f"{replace(self, subset=str(next(iter(subsets))))}."
        )
