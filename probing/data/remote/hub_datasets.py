"""A dataset on the Hugging Face Hub. Only its data files are fetched, so its own code never runs."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

import huggingface_hub

from probing.data.folders import data_in
from probing.data.lines import MAX_FILE_BYTES
from probing.errors import DimprobeError
from probing.io.disk import replacing
from probing.io.environment import cache_folder
from probing.progress import Progress

_PART = r"\w[\w.-]{0,95}"
_NAME = re.compile(rf"hf:({_PART}/{_PART})((?:/{_PART}){{0,4}})(?:@({_PART}))?", re.ASCII)
_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class HubDataset:
    repository: str
    subset: str
    """A folder in the repository, or nothing."""
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """`hf:OWNER/NAME`, then perhaps `/SUBSET` and `@REVISION`."""
        found = _NAME.fullmatch(text)
        return cls(found[1], found[2].lstrip("/"), found[3]) if found else None

    def __str__(self) -> str:
        return f"hf:{Path(self.repository, self.subset)}" + (f"@{self.revision}" if self.revision else "")

    @property
    def url(self) -> str:
        return f"{huggingface_hub.constants.ENDPOINT}/datasets/{self.repository}"

    @property
    def folder(self) -> Path:
        return cache_folder() / "datasets-v1" / quote(str(self), safe="")

    def fetch(self, progress: Progress) -> Path:
        """Downloaded once. The folder appears whole or not at all."""
        if not self.folder.is_dir():
            try:
                self._download(progress)
            except (
                OSError,
                huggingface_hub.errors.HTTPError,
                huggingface_hub.errors.HFValidationError,
            ) as error:
                raise DimprobeError(self._reason(error), field="treebank") from None
        return self.folder

    def _download(self, progress: Progress) -> None:
        about = huggingface_hub.dataset_info(
            self.repository, revision=self.revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
        )
        sizes = {Path(file.rfilename): file.size or 0 for file in about.siblings or []}
        files = self._data_files(list(sizes))
        if (size := sum(map(sizes.__getitem__, files.values()))) > MAX_FILE_BYTES:
            raise DimprobeError(
                f"{self} has {size / 2**30:.1f} GiB of data, over the limit of 1 GiB. Save a part and give that.",
                field="treebank",
            )
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch, replacing(self.folder) as draft:
            draft.mkdir()
            for done, (name, path) in enumerate(files.items()):
                progress("downloading the dataset", done, len(files))
                fetched = huggingface_hub.hf_hub_download(
                    self.repository,
                    path.as_posix(),
                    repo_type="dataset",
                    revision=about.sha,
                    local_dir=scratch,
                )
                Path(fetched).rename(draft / name)

    def _data_files(self, paths: list[Path]) -> dict[str, Path]:
        if files := data_in(Path(self.subset), paths):
            return files
        below = sorted({path.parent for path in paths if Path(self.subset) in path.parent.parents})
        subsets = {folder: files for folder in below if (files := data_in(folder, paths))}
        if len(subsets) == 1:
            return subsets.popitem()[1]
        if not subsets:
            raise DimprobeError(
                f"{self} holds no tables, and a dataset's own loading code is never run. See its files at {self.url}.",
                field="treebank",
            )
        raise DimprobeError(
            f"{self} has {len(subsets)} subsets, such as {', '.join(map(str, list(subsets)[:12]))}. Name one: "
            f"hf:{self.repository}/{next(iter(subsets))}.",
            field="treebank",
        )

    def _reason(self, error: Exception) -> str:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            return (
                f"The Hub has no dataset {self}, or it is private or gated (set HF_TOKEN). Check {self.url}."
            )
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"Could not fetch {self} from {self.url} ({cause}). Check the name and the network."
