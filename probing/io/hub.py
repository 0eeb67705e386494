"""Files of a repository on the Hugging Face Hub, with one explanation for each way that fetching fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
from huggingface_hub import constants

from probing.errors import DimprobeError, first_line

_LISTING_SECONDS = 20
_FIELDS = {"transformers model": "model", "SAE": "sae", "dataset": "dataset"}


@dataclass(frozen=True)
class Repository:
    name: str
    holds: Literal["transformers model", "SAE", "dataset"]
    revision: str | None = None
    advice: Callable[[], str] = str
    """What else the user may have meant, for when the name fails."""

    @property
    def url(self) -> str:
        return f"{constants.ENDPOINT}/{'datasets/' * (self.holds == 'dataset')}{self.name}"

    def listing(self) -> tuple[str | None, dict[str, int]]:
        """The revision's commit, and its files. Only a dataset's come with their sizes in bytes."""
        is_dataset = self.holds == "dataset"
        look_up = huggingface_hub.dataset_info if is_dataset else huggingface_hub.model_info
        with self.explained():
            about = look_up(
                self.name, revision=self.revision, files_metadata=is_dataset, timeout=_LISTING_SECONDS
            )
        return about.sha, {file.rfilename: file.size or 0 for file in about.siblings or []}

    def download(self, file: str, commit: str | None, **options: Any) -> Path:
        kind = "dataset" if self.holds == "dataset" else None
        with self.explained():
            return Path(
                huggingface_hub.hf_hub_download(self.name, file, repo_type=kind, revision=commit, **options)
            )

    @contextmanager
    def explained(self) -> Iterator[None]:
        from huggingface_hub import errors  # noqa: PLC0415 (it loads an HTTP client)

        field = _FIELDS[self.holds]
        try:
            yield
        except errors.RevisionNotFoundError:
            raise DimprobeError(
                f"{self.name} has no revision {self.revision!r}. Its branches and tags are listed at {self.url}.",
                field="revision" if field == "model" else field,
            ) from None
        except errors.GatedRepoError:
            message = f"{self.name} is gated. Accept its terms at {self.url}, and set HF_TOKEN."
            raise DimprobeError(message, field=field) from None
        except Exception as error:  # The client passes on those of the network and the disk.
            problem = (
                f"Could not fetch {self.name!r} from {self.url} ({first_line(error)}). Check the network."
            )
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                problem = f"The Hugging Face Hub has no {self.holds} {self.name!r}, or it is private (set HF_TOKEN)."
            raise DimprobeError(f"{problem} {self.advice()}".strip(), field=field) from error
