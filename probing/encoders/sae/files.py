"""Finding SAEs in a folder, an upload or a Hugging Face repository, and describing them in one form."""

import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Literal

from huggingface_hub import constants

from probing.encoders.naming import parse_source
from probing.encoders.sae.libraries import (
    Fields,
    Library,
    LlamaScope,
    Place,
    at_any_layer,
    described,
    library_of,
    place_of_folder,
    place_of_hook,
)
from probing.errors import DimprobeError
from probing.io.disk import digest_of, file_digest, remembered
from probing.io.downloads import Repository
from probing.schema.probe_request import Layers

_CONFIGURATIONS = ("cfg.json", "config.json", "hyperparams.json")
# Some libraries say where an SAE belongs only in its folder's path, which an upload keeps in this file.
_ORIGIN_FILE = "origin.txt"
# An upload has no subfolders, so there the names of each SAE's files begin with its number.
_NUMBER = re.compile(r"^\d+--")
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w./-]+))?", re.ASCII)
_FOLDERS_DEEP = 4
_MOST_LISTED = 12
_MOST_CONFIGURATIONS_READ = 200


@dataclass(frozen=True)
class _Source:
    """A folder or a repository."""

    location: str
    root: PurePosixPath
    names: Collection[str]
    fetch: Callable[[str], Path]


@dataclass(frozen=True)
class SaeFiles:
    """One SAE's files, each fetched when it is first needed."""

    source: _Source
    name: PurePosixPath
    """The path of the weights within the source."""

    @property
    def label(self) -> str:
        """A label that tells this SAE from the others in its source."""
        stands_alone = self.name.parent.name and not self.name.match("*.sae.pt")
        return str(self.name.parent if stands_alone else self.name).removesuffix("/checkpoints")

    @cached_property
    def weights(self) -> Path:
        return self.source.fetch(str(self.name))

    @cached_property
    def configuration(self) -> Path | None:
        above = [f"{self.name.parent.parent / 'hyperparams.json'}"] if self._library is LlamaScope else []
        return self._first_of([*map(self._beside, _CONFIGURATIONS), *above])

    @cached_property
    def origin(self) -> str:
        """The end of its folder's path, where it was first saved."""
        if noted := self._first_of([self._beside(_ORIGIN_FILE)]):
            return noted.read_text(errors="replace").strip()
        return "/".join((self.source.root / self.name).parent.parts[-6:])

    @contextmanager
    def read(self) -> Iterator[Library]:
        """The SAE's library, for a `with` block.

        Errors in the block are explained too, since they show a missing key.
        """
        configuration, path = self.configuration, self._path
        name = self.source.location + (f" ({self.label})" if self.name.parent.name else "")
        try:
            yield described(json.loads(configuration.read_bytes()) if configuration else {}, path)
        except DimprobeError as error:
            raise DimprobeError(f"{name} {error}", field="sae") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise DimprobeError(
                f"{name} has the weights of a {self._library.name} SAE, but its configuration is missing or damaged "
                f"({error!r}). Copy the whole folder again.",
                field="sae",
            ) from None

    @cached_property
    def place_by_path(self) -> Place:
        if self._library.is_placed_by_path:
            return described({}, self._path).place()
        return place_of_hook(self.name.parent.name)

    @cached_property
    def place(self) -> Place:
        with self.read() as library:
            return library.place()

    @property
    def layer(self) -> int | None:
        """The SAE's layer, from its path if possible, which spares fetching its configuration."""
        if (layer := self.place_by_path[1]) is None and (layer := self.place[1]) is None:
            return place_of_folder(str(self.name.parent))[1]  # Only a guess, since makers count differently.
        return layer

    @property
    def _library(self) -> type[Library]:
        library = library_of(_plain(self.name))
        assert library
        return library

    @property
    def _path(self) -> PurePosixPath:
        return PurePosixPath(self.origin, _plain(self.name))

    def _beside(self, name: str) -> str:
        return str(self.name.with_name(self.name.name.removesuffix(_plain(self.name)) + name))

    def _first_of(self, names: Sequence[str]) -> Path | None:
        return next((self.source.fetch(name) for name in names if name in self.source.names), None)


def is_repository(location: str) -> bool:
    return _REPOSITORY.fullmatch(location) is not None


def sae_as_typed(location: str) -> str:
    """The location as it was typed, or its absolute path if it is a folder, which wins over a repository of that
    name.
    """
    path = os.path.expanduser(location)  # noqa: PTH111 (never raises)
    return os.path.abspath(path) if os.path.exists(path) else location  # noqa: PTH100, PTH110


def find_saes(location: str, layers: Layers, *, joint: bool, site: str | None = None) -> list[SaeFiles]:
    """The files of one SAE for each layer asked for, ascending. Where a layer has several, `site` chooses."""
    repository = _REPOSITORY.fullmatch(location)
    found = (
        _in_repository(repository[1], (repository[2] or "").strip("/"))
        if repository
        else _in_folder(location)
    )
    if len(found) == 1 and not (joint and isinstance(layers, list) and len(set(layers)) > 1):
        return found
    is_vague = layers == "last" or not (joint or (isinstance(layers, list) and len(layers) == 1))
    if is_vague or sum(each.place_by_path[1] is None for each in found) > _MOST_CONFIGURATIONS_READ:
        how = "Choose one by its layer, search them with --layer all --joint, or name" if is_vague else "Name"
        raise _choice(f"{location} holds {len(found)} SAEs. {how} one's folder", found)
    by_layer: dict[int, list[SaeFiles]] = defaultdict(list)
    unplaced: list[SaeFiles] = []
    for each in found:
        (unplaced if each.layer is None else by_layer[each.layer]).append(each)
    if unplaced and (layers == "all" or not by_layer):
        raise _choice(
            f"{location} holds SAEs whose layer is unknown. Give one's layer, and name its folder", unplaced
        )
    if missing := [] if isinstance(layers, str) else sorted(set(layers) - set(by_layer)):
        raise DimprobeError(
            f"{location} has no SAE at layer {', '.join(map(str, missing))}. Choose from layers "
            f"{', '.join(map(str, sorted(by_layer)))}.",
            field="layers",
        )
    return [
        _only(by_layer[layer], site) for layer in sorted(by_layer if isinstance(layers, str) else set(layers))
    ]


@contextmanager
def sae_upload(
    location: str, layers: Layers, *, joint: bool, site: str | None = None
) -> Iterator[tuple[dict[str, Path], str]]:
    """The files of an upload in which the same request finds the same SAEs, and a name for it."""
    found = find_saes(location, layers, joint=joint, site=site)
    files: dict[str, Path] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, each in enumerate(found):
            prefix = f"{number}--" if len(found) > 1 else ""
            origin = Path(scratch, prefix + _ORIGIN_FILE)
            origin.write_text(each.origin, encoding="utf-8")
            paths = filter(None, (each.weights, each.configuration, origin))
            files |= {prefix + _plain(path): path for path in paths}
        first = found[0]
        yield (
            files,
            (first.configuration or first.weights).parent.name if len(found) == 1 else first.source.root.name,
        )


def _only(found: list[SaeFiles], site: str | None) -> SaeFiles:
    if site and len(found) > 1:
        at_site = [each for each in found if at_any_layer(each.place[0] or "") == at_any_layer(site)]
        found = at_site or found
    if len(found) > 1:
        problem = f"{found[0].source.location} holds {len(found)} SAEs at layer {found[0].layer}"
        raise _choice(f"{problem}. Choose by site, or name a folder with one to a layer", found)
    return found[0]


def _choice(problem: str, found: Sequence[SaeFiles]) -> DimprobeError:
    labels = ", ".join(each.label for each in found[:_MOST_LISTED]) + (
        ", …" if len(found) > _MOST_LISTED else ""
    )
    return DimprobeError(f"{problem} (in a repository, as ORG/REPO:FOLDER): {labels}.", field="sae")


def _plain(file: PurePosixPath | Path) -> str:
    return _NUMBER.sub("", file.name)


def _weights_among(names: Collection[str], within: str, location: str) -> list[PurePosixPath]:
    paths = sorted(map(PurePosixPath, names))
    if weights := [path for path in paths if path.is_relative_to(within) and library_of(_plain(path))]:
        return weights
    raise DimprobeError(
        f"{location} holds no SAE that dimprobe reads: no sae_weights.safetensors, sae.safetensors, params.npz, "
        "params.safetensors, ae.pt, layerN.sae.pt or final.safetensors. Name the SAE's own folder. For another "
        "format, load it in SAELens and save it from there.",
        field="sae",
    )


def _in_folder(location: str) -> list[SaeFiles]:
    root, within = Path(os.path.abspath(os.path.expanduser(location))), ""  # noqa: PTH100, PTH111 (these never raise)
    if library_of(root.name):
        root, within = root.parent, root.name
    if not os.path.isdir(root):  # noqa: PTH112 (never raises)
        raise DimprobeError(
            f"There is no folder {root}. An SAE is a folder, an upload's id, ORG/REPO or ORG/REPO:FOLDER.",
            field="sae",
        )
    names = {
        path.relative_to(root).as_posix()
        for depth in range(1 if within else _FOLDERS_DEEP)
        for path in root.glob("*/" * depth + "*")
    }
    source = _Source(location, PurePosixPath(root), names, root.joinpath)
    return [SaeFiles(source, name) for name in _weights_among(names, within, location)]


def _in_repository(repository: str, folder: str) -> list[SaeFiles]:
    """The SAEs' files in a repository. The listing is cached, so a repeat needs no network."""
    hub = Repository(repository, "SAE", advice=lambda: f"Write ./{repository} for a folder.")
    location, key = f"{repository}:{folder}".rstrip(":"), [constants.ENDPOINT, repository, folder]

    def look_up() -> tuple[str | None, list[str]]:
        commit, files = hub.listing()
        _weights_among(files, folder, location)  # A refusal is not remembered.
        return commit, list(files)

    commit, names = remembered(key, look_up)
    source = _Source(location, PurePosixPath(repository), set(names), partial(hub.download, commit=commit))
    return [SaeFiles(source, name) for name in _weights_among(names, folder, location)]


Activation = Literal["relu", "jumprelu", "topk", "groupmax", "gated"]
Normalisation = Literal["none", "layer_norm", "constant_norm_rescale", "average_norm", "unscaled_embedding"]


@dataclass(frozen=True)
class Sae:
    name: str
    library: str
    weights: Path
    revision: str
    """A hash of its weights and configuration."""
    component: str | None
    layer: int | None
    """With `component`, where it belongs. None where its files do not say."""
    activation: Activation
    k: int = 0
    subtracts_bias: bool = True
    """Whether the decoder's bias is taken from the input."""
    normalisation: Normalisation = "none"
    average_norm: float | None = None
    threshold: float | None = None
    """With `average_norm`, given here where the weights do not hold it."""
    scales_by_decoder: bool = False
    gates_by_decoder: bool = False
    """Whether the threshold applies to a feature times the norm of its decoder's row."""
    centred: bool = False
    """Whether it was trained on TransformerLens's residual, from which the mean of each vector is taken."""
    reconstructs: bool = True
    """False for a transcoder, which predicts another site."""
    start_token: bool | None = None
    model: str | None = None
    context_size: int | None = None
    """The length of the inputs that it was trained on, special tokens included."""
    neuronpedia_id: str | None = None
    """`MODEL/SOURCE`, under which Neuronpedia shows its features."""
    doubts: tuple[str, ...] = ()
    """The assumptions that were needed to read it. Each is a phrase that follows the SAE's name."""

    def check_model(self, name: str) -> None:
        """Refuse a model other than the one it was trained on, judged by name.

        A tuned model's name extends its base's.
        """
        if not (self.model and parse_source(name).on_hub):
            return
        short, long = sorted(
            (
                re.sub(r"^meta-|-pt$|[^a-z0-9]", "", PurePath(each).name.lower())
                for each in (self.model, name)
            ),
            key=len,
        )
        if not long.startswith(short) or long.removeprefix(short).startswith("deduped"):
            raise DimprobeError(
                f"{self.name} was trained on {self.model}, not on {name}. Probe that model.", field="sae"
            )


def start_token_for(sae: Sae | None, asked: bool) -> bool:
    """Whether to add a start token: as the SAE was trained, if its files say, and otherwise as asked."""
    if sae and sae.start_token and not asked:
        raise DimprobeError(f"{sae.name} was trained with a start token. Leave that on.", field="start_token")
    return asked if not sae or sae.start_token is None else sae.start_token


def read_saes(location: str, layers: Layers, *, joint: bool, site: str | None = None) -> list[Sae]:
    """One SAE, or for a joint search one for each layer, ascending. All have the same start token and context size.

    Where a layer has several, `site` chooses.
    """
    found = find_saes(location, layers, joint=joint, site=site)
    # Before any weights are fetched.
    sites = {at_any_layer(each.place[0] or "an unknown site"): each.label for each in found}
    if len(sites) > 1:
        raise DimprobeError(
            f"{location} holds SAEs of different sites: {', '.join(f'{at} ({label})' for at, label in sites.items())}. "
            "Choose layers of one site, or name a folder with only those.",
            field="sae",
        )
    if len(found) > 1 and (misnamed := [each for each in found if each.layer != each.place[1]]):
        raise DimprobeError(
            f"In {location}, {misnamed[0].label} is named after layer {misnamed[0].layer}, and its configuration does "
            "not say so. Correct one of them, or move it away.",
            field="sae",
        )
    saes = [_read(location, each) for each in found]
    start_tokens = {sae.start_token: sae.layer for sae in saes if sae.start_token is not None}
    if len(start_tokens) > 1:
        raise DimprobeError(
            f"In {location}, the SAE at layer {start_tokens[True]} was trained with a start token, and the one at "
            f"layer {start_tokens[False]} without. One pass cannot serve both, so search them apart.",
            field="sae",
        )
    shortest = min((sae.context_size for sae in saes if sae.context_size), default=None)
    return [replace(sae, start_token=next(iter(start_tokens), None), context_size=shortest) for sae in saes]


def revision_of(saes: Sequence[Sae]) -> str:
    """One revision for several SAEs, as a result records it."""
    return saes[0].revision if len(saes) == 1 else digest_of([sae.revision for sae in saes])


def _read(location: str, files: SaeFiles) -> Sae:
    with files.read() as library:
        encoding: Fields = (
            dict(zip(("component", "layer"), library.place(), strict=True)) | library.encoding()
        )
        remarks = library.remarks()
        remarks["doubts"] = tuple(remarks.get("doubts", ()))
        if (size := remarks.get("context_size")) is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"the context size is {size!r}")
    try:
        revision = digest_of([file_digest(files.weights), encoding])
    except OSError as error:
        raise DimprobeError(
            f"Cannot read {files.weights}: {error.strerror}. Copy it again.", field="sae"
        ) from None
    return Sae(location, library.name, files.weights, revision, **encoding, **remarks)
