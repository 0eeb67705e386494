"""Finding a model on the Hugging Face Hub, and fetching only the files that we load.

transformers is given the snapshot's folder, never the name: it would prefer a local folder of that
name, and would ask the Hub about each optional file on every load.
"""

import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from probing.encoders.hf.weights import PICKLED, SAFE, choose_weights, has_weights, shards
from probing.encoders.naming import CHOICES
from probing.errors import DimprobeError, first_line
from probing.progress import Progress

_TOKENIZER_FILE = re.compile(r"[\w.-]*(token|vocab|merges)[\w.-]*\.(json|txt)|[\w.-]+\.(model|codes|spm)")


class _Silent(tqdm):
    def __init__(self, **_: object) -> None:
        super().__init__(disable=True)


def address(name: str) -> str:
    return f"{constants.ENDPOINT}/{name}"


def is_downloaded(name: str, revision: str | None) -> bool:
    folder = _known_snapshot(name, revision)
    return folder is not None and has_weights(folder, SAFE + PICKLED)


def find_snapshot(name: str, revision: str | None) -> Path:
    """The folder, named by its commit, of this revision. One seen before costs no network call."""
    if folder := _known_snapshot(name, revision):
        return folder
    with _explained(name, revision):
        # A single attempt first: a download retries a dead host for a long time before it gives up.
        url = huggingface_hub.hf_hub_url(name, "config.json", revision=revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return _download(name, revision, "config.json").parent


def fetch_tokenizer(name: str, snapshot: Path) -> None:
    has_vocabulary = any((snapshot / file).exists() for file in ("tokenizer.json", "vocab.txt"))
    if has_vocabulary and (snapshot / "tokenizer_config.json").exists():
        return
    try:
        files = _list_files(name, snapshot.name)
    except DimprobeError:
        if any(_TOKENIZER_FILE.fullmatch(path.name) for path in snapshot.iterdir()):
            return  # Offline, with a model that may simply have no more files than these.
        raise
    with _explained(name, snapshot.name):
        # The file that marks the set as complete comes last.
        for file in sorted(filter(_TOKENIZER_FILE.fullmatch, files), key="tokenizer_config.json".__eq__):
            _download(name, snapshot.name, file)


def fetch_weights(name: str, snapshot: Path, allow_pickle: bool, progress: Progress) -> None:
    if has_weights(snapshot, SAFE + PICKLED if allow_pickle else SAFE):
        return
    weights = choose_weights(name, _list_files(name, snapshot.name), allow_pickle)
    _download_reporting(name, snapshot.name, weights, progress)
    for file in shards(snapshot / weights):
        _download_reporting(name, snapshot.name, file, progress)


def _download_reporting(name: str, commit: str, file: str, progress: Progress) -> None:
    """Download in a thread, so that `progress` is called from ours, and can raise to stop the wait."""
    counts = {"done": 0, "total": 0}
    outcome: Future[Path] = Future()

    class Counter(_Silent):
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
            super().__init__()
            counts.update(done=initial, total=total or 0)

        def update(self, n: float | None = 1) -> None:
            counts["done"] += int(n or 0)

    def work() -> None:
        try:
            outcome.set_result(_download(name, commit, file, Counter))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    while not wait([outcome], timeout=0.25).done:
        progress("downloading the model", counts["done"], max(counts["total"], counts["done"] + 1))
    with _explained(name, commit):
        size = outcome.result().stat().st_size
    progress("downloading the model", size, size)


def _known_snapshot(name: str, revision: str | None) -> Path | None:
    if revision is not None and (revision.startswith("/") or ".." in revision):
        raise DimprobeError(f"{revision!r} is not a branch, a tag or a commit.", field="revision")
    with _explained(name, revision):
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _list_files(name: str, commit: str) -> list[str]:
    with _explained(name, commit):
        info = huggingface_hub.model_info(name, revision=commit, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return [file.rfilename for file in info.siblings or []]


def _download(name: str, revision: str | None, file: str, bar: type[_Silent] = _Silent) -> Path:
    return Path(huggingface_hub.hf_hub_download(name, file, revision=revision, tqdm_class=bar))


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except DimprobeError:
        raise
    except errors.RevisionNotFoundError:
        raise DimprobeError(
            f"{name} has no revision {revision!r}. Its branches and tags are listed at {address(name)}.",
            field="revision",
        ) from None
    except errors.GatedRepoError:
        raise DimprobeError(
            f"{name} is gated. Accept its terms at {address(name)}, and set HF_TOKEN.", field="model"
        ) from None
    except Exception as error:
        raise DimprobeError(_reason(name, error), field="model") from error


def _reason(name: str, error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        problem = f"The Hugging Face Hub has no transformers model {name!r}, or it is private (set HF_TOKEN)."
    else:
        problem = (
            f"Could not fetch {name!r} from {constants.ENDPOINT} ({first_line(error)}). "
            "Check the name and the network."
        )
    snapshots = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*/config.json")
    known = sorted({path.parents[2].name.removeprefix("models--").replace("--", "/") for path in snapshots})
    return f"{problem} {CHOICES}" + (f" Already downloaded: {', '.join(known[:20])}." if known else "")
