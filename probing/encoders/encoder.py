"""What every source of vectors is, where a dimension lies in it, and what it gives."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import Dataset
from probing.data.inputs import Inputs
from probing.encoders.sae.files import Sae
from probing.errors import DimprobeError
from probing.io.disk import file_digest
from probing.progress import Progress
from probing.schema.fields import Medium
from probing.schema.names import own_spelling
from probing.schema.probe_request import Layers
from probing.schema.results import Result

if TYPE_CHECKING:
    from probing.encoders.hf.lens import Lens
    from probing.encoders.hf.models import LanguageModel
    from probing.encoders.hf.runner import Runner
    from probing.encoders.hf.transformer import Transformer


NO_VECTOR = -1
NO_SUBTOKEN = "no sub-token"
Objective = Literal["masked", "causal"]


@dataclass(frozen=True)
class Site:
    """A place in a model, for reading and for editing."""

    layer: int
    """0 is the embedding layer, and n is block n."""
    component: str = "residual"
    """A request's `site`. Only an SAE asks for `mlp_output`, `attention_output`, `residual_mid` or `input:PATH`."""
    sae: Sae | None = None
    """With an SAE, the dimensions are its features, and the last residual is read before the final norm."""
    columns: tuple[int, ...] | None = None
    """If given, only these indices are read. The encoder must know its `widths`."""

    @property
    def has_threshold(self) -> bool:
        """Whether 0 means that a dimension is off, as it does for a neuron or a feature."""
        return bool(self.sae) or self.component in ("mlp", "experts")


@dataclass(frozen=True)
class Coverage:
    """Which spans have a vector, and what the user should know of them."""

    row_of_span: NDArray[np.int64]  # (spans,) NO_VECTOR where there is none; equal forms may share a row
    missing_reason: str = "no vector"
    notes: Sequence[str] = ()
    layer_notes: Mapping[int, str] = field(default_factory=dict)
    explained_variance: float | None = None
    """The share of its site's variance that an SAE reconstructs."""
    device: str = "cpu"
    """Where the vectors were computed."""


@dataclass(frozen=True)
class Vectors:
    """Span `i` at a site is `at[site][row_of_span[i]]`."""

    at: Mapping[Site, Any]  # (rows, width) each: an array, often memory-mapped, or an SAE's features in CSR
    coverage: Coverage

    @property
    def row_of_span(self) -> NDArray[np.int64]:
        return self.coverage.row_of_span

    def of(self, sites: Sequence[Site]) -> "Vectors":
        return Vectors({site: self.at[site] for site in sites}, self.coverage)

    @property
    def notes(self) -> list[str]:
        by_layer = self.coverage.layer_notes
        return [*self.coverage.notes, *(by_layer[site.layer] for site in self.at if site.layer in by_layer)]


class Store:
    """Where an encoder puts rows as it computes them. This one is memory; the cache has its own."""

    def open(self, shapes: Mapping[Site, tuple[int, int]], dtype: str = "float32") -> int:
        """Make room, and return how many texts an earlier attempt has stored already."""
        self._arrays = {site: np.zeros(shape, dtype) for site, shape in shapes.items()}
        return 0

    def write(self, site: Site, first_row: int, rows: NDArray[np.floating]) -> None:
        self._arrays[site][first_row : first_row + len(rows)] = rows

    def checkpoint(self, texts_done: int) -> None:
        """All the rows of this many texts have been written."""

    def finish(self, coverage: Coverage, sparse: Mapping[Site, Any] | None = None) -> Vectors:
        """Record that all is written.

        Sparse matrices are handed over whole, since their size is not known beforehand.
        """
        return Vectors({**self._arrays, **(sparse or {})}, coverage)


class Encoder(Protocol):
    """Turns spans into vectors. Subclasses are dataclasses, and the defaults suit one that can only `encode`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    reads_text: ClassVar[bool] = True
    """False for vectors that were computed elsewhere, for one dataset."""

    has_subtokens: ClassVar[bool] = False
    """Whether it runs a model over sub-tokens, and so has pooling, a precision and a `lens`."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def revision(self) -> str:
        """The model's commit, or a hash of its content."""

    @property
    def layers(self) -> list[int]:
        """The numbers of its layers, ascending."""

    def encode(self, spans: Any, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        """`spans` are the kind of `Inputs` that it reads. Vectors that are computed go through the store."""

    def identity(self) -> dict[str, Any]:
        """All that decides the vectors. A field counts unless it is marked `compare=False`."""
        recipe = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        return {"kind": type(self).__name__, "revision": self.revision, **recipe}

    def is_known(self) -> bool:
        """Whether `identity` captures what the encoder computes. If not, its vectors are not cached."""
        return True

    def is_stored(self) -> bool:
        """Whether its identity covers the whole model, head included, so that its cards may be cached."""
        return True

    def check_unchanged(self) -> None:
        """Raise if what the vectors are read from has changed since `revision` was taken."""
        return

    def sites(self, layers: Layers, component: str | None = None, sae: Sae | None = None) -> list[Site]:
        if sae or component not in (None, "residual"):
            raise DimprobeError(
                f"Only a Hugging Face model has sites and SAEs. Leave them out for {self.name}.",
                field="sae" if sae else "site",
            )
        return [Site(layer) for layer in choose_layers(layers, self.layers, self.name)]

    def namer(self, site: Site) -> Callable[[int], str]:
        """A function from a dimension's index at this site to its name, such as L3.mlp.559."""
        return str

    def widths(self, sites: Sequence[Site], progress: Progress) -> dict[Site, int] | None:
        """Each site's width, if it is known without encoding and the encoder can read only some columns and spans."""
        return None

    def recorded(self) -> dict[str, Any]:
        """The fields of a result that it takes to compute such vectors again."""
        return {"pooling": "mean"}

    def reading(self, spans: Inputs) -> "Encoder":
        """The encoder, set up for these inputs, such as conversations or pictures. Raises if it cannot read them."""
        if self.reads_text:
            check_medium(self.name, "text", spans.medium)
        return self

    def reading_corpus(self, texts: Inputs) -> "Encoder":
        """The same, for text other than the dataset's."""
        return self.reading(texts)

    def neuron_site(self) -> str | None:
        """The site at which every layer has neurons: mlp or experts."""
        return None

    def medium(self) -> Medium:
        return "text"

    def vetted(self, dataset: Dataset) -> Dataset:
        """The dataset without the examples that this encoder cannot read, and with warnings about the rest."""
        return dataset

    def showing_input(self, dataset: Dataset) -> Dataset:
        """The dataset with a note of how the model is given its first example."""
        return dataset

    def as_recorded(self, result: Result, *, strict: bool) -> "tuple[Encoder, list[str]]":
        """The encoder, set up to read text as it did for this result, and notes.

        If `strict`, a changed model is refused.
        """
        return self, []

    def causal(self) -> "Transformer":
        """The encoder itself if it can generate text. Raises otherwise."""
        raise DimprobeError(
            f"Steering needs a causal language model with its head, and {self.name} is none. Probe a model such as "
            "GPT-2.",
            field="model",
        )

    def lens(
        self, addresses: "Sequence[Address]", progress: Progress, loaded: "Runner | None" = None
    ) -> "Lens":
        """A lens that reads these dimensions on every sub-token. A caller that has `loaded` the model passes it."""
        raise DimprobeError(f"Only a Hugging Face model has sub-tokens to show, and {self.name} is not one.")

    def doubts(self, texts: Sequence[str], remedy: str) -> list[str]:
        """Warnings of what it would misread in texts as written."""
        return []

    def too_long(self, spans: Any) -> list[int]:
        """The texts that do not fit in one input."""
        return []

    def untrained(self, seed: int) -> "Encoder":
        raise DimprobeError(
            f"Only a Hugging Face model has an untrained counterpart, and {self.name} is not one. Use the "
            "control 'random_labels'.",
            field="controls",
        )

    def objective(self) -> Objective:
        """Whether the model is causal or masked. Raises if it is neither, without loading any weights."""
        raise self._predicts_no_words()

    def language_model(self, progress: Progress) -> "LanguageModel":
        """The model with its word-predicting head."""
        raise self._predicts_no_words()

    def _predicts_no_words(self) -> DimprobeError:
        return DimprobeError(
            "Patching or ablation needs a masked or causal language model from Hugging Face, with its head, "
            f"and {self.name} is neither. Use a model such as GPT-2 or mBERT.",
            field="model",
        )


@dataclass(frozen=True)
class FileEncoder(Encoder):
    """An encoder whose whole content is one file."""

    path: Path = field(compare=False)

    @property
    def name(self) -> str:
        return str(self.path)

    @cached_property
    def revision(self) -> str:
        with reading(self.name):
            return file_digest(self.path)


@contextmanager
def reading(model: str) -> Iterator[None]:
    """Turn an error in reading the model's file into a message for the user."""
    try:
        yield
    except OSError as error:
        raise DimprobeError(
            f"Could not use {model}: {error}. Check that the model can be read, and that the cache "
            "(DIMPROBE_CACHE) can be written and has space.",
            field="model",
        ) from error


def check_medium(model: str, own: Medium, given: Medium) -> None:
    if own != given:
        examples = {
            "text": "EleutherAI/pythia-70m",
            "pictures": "facebook/dinov2-small",
            "sound": "openai/whisper-base",
        }
        raise DimprobeError(
            f"{model} reads {own}, and this needs a model that reads {given}, such as {examples[given]}.",
            field="model",
        )


def check_finite(
    rows: NDArray[np.floating],
    span_of_row: Any,
    model: str,
    site: Site,
    spans: Inputs,
    remedy: str,
) -> None:
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        span = int(span_of_row[finite.argmin()])
        raise DimprobeError(
            f"{model} has a NaN or infinite value at layer {site.layer} for the word {spans.preview(span)[:80]!r} in "
            f"sentence {spans.input_of(np.array(span)) + 1}, and no probe can be fitted to that. {remedy}",
            field="model",
        )


def choose_layers(asked: Layers, available: list[int], owner: str) -> list[int]:
    if isinstance(asked, str):
        return available if asked == "all" else available[-1:]
    if unknown := sorted(set(asked) - set(available)):
        raise DimprobeError(
            f"{owner} has no layer {', '.join(map(str, unknown))}. {_describe(available)}.", field="layers"
        )
    return sorted(set(asked))


def _describe(available: list[int]) -> str:
    first, last = available[0], available[-1]
    if first == last:
        return f"Its only layer is {first}"
    if last - first + 1 == len(available):
        return f"Its layers are {first} to {last}"
    return f"Its layers are {', '.join(map(str, available))}"


OpenEncoder = Callable[..., Encoder]
"""From a model as a request names it, its revision, and how it is to be read."""


@dataclass(frozen=True)
class Address:
    site: Site
    index: int
    """Within the site, counted from 0."""
    name: str

    def __str__(self) -> str:
        return self.name


Namer = Callable[[Site], Callable[[int], str]]
"""For a site, the function that names each of its indices."""


@dataclass(frozen=True)
class Layout:
    """The sites of one search, concatenated. A dimension is an index into that concatenation."""

    widths: Mapping[Site, int]
    """Each site's width, in ascending order of layer."""
    namer: Namer
    """The encoder's `namer`."""

    @classmethod
    def at(cls, sites: Iterable[Site], layer_widths: Mapping[int, int], namer: Namer) -> Self:
        """The layout of those sites whose layers a stored result has."""
        return cls({site: layer_widths[site.layer] for site in sites if site.layer in layer_widths}, namer)

    @property
    def sites(self) -> list[Site]:
        return list(self.widths)

    @property
    def width(self) -> int:
        return sum(self.widths.values())

    @cached_property
    def starts(self) -> dict[Site, int]:
        """The dimension at which each site begins."""
        return dict(zip(self.widths, accumulate(self.widths.values(), initial=0), strict=False))

    def columns(self, site: Site) -> slice:
        return slice(self.starts[site], self.starts[site] + self.widths[site])

    def address(self, dimension: int) -> Address:
        site = self.sites[bisect_right(list(self.starts.values()), dimension) - 1]
        index = dimension - self.starts[site]
        return Address(site, index, self._name(site, index))

    def names(self, dimensions: Iterable[int] | None = None) -> list[str]:
        """The names of these dimensions, by default of them all."""
        if dimensions is None:
            return [self._name(site, index) for site, width in self.widths.items() for index in range(width)]
        return [self.address(dimension).name for dimension in dimensions]

    def find(self, given: int | str) -> int | None:
        """The dimension with this number or printed name, if there is one."""
        if isinstance(given, str):
            return self._by_name.get(own_spelling(given))
        return given if given < self.width else None

    def named(self, given: Sequence[int | str], model: str) -> list[int]:
        """The dimensions with these numbers or names. Raises if any is not here."""
        if len(found := [each for each in map(self.find, given) if each is not None]) < len(given):
            raise DimprobeError(f"dimensions {missing_from([self], given, model)}", field="dimensions")
        return found

    def by_site(self, dimensions: Iterable[int]) -> dict[Site, list[int]]:
        """These dimensions' indices within each site, in the order given."""
        indices: dict[Site, list[int]] = {site: [] for site in self.widths}
        for address in map(self.address, dimensions):
            indices[address.site].append(address.index)
        return indices

    def narrowed(self, dimensions: Iterable[int]) -> list[Site]:
        """The sites that hold these dimensions, each naming its columns."""
        ordered = np.unique(np.fromiter(dimensions, np.int64))
        indices = np.split(ordered, np.searchsorted(ordered, list(self.starts.values())[1:]))
        return [
            replace(site, columns=tuple((own - start).tolist()))
            for (site, start), own in zip(self.starts.items(), indices, strict=True)
            if len(own)
        ]

    def _name(self, site: Site, index: int) -> str:
        name = self._namers[site](index)
        # A file of vectors calls its dimensions by bare numbers, which every layer has.
        return f"L{site.layer}.{name}" if name.isdigit() and len(self.widths) > 1 else name

    @cached_property
    def _namers(self) -> dict[Site, Callable[[int], str]]:
        return {site: self.namer(site) for site in self.widths}

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: dimension for dimension, name in enumerate(self.names())}


def missing_from(layouts: Sequence[Layout], given: Sequence[int | str], model: str) -> str:
    """The end of an error message that says why no search has all of these dimensions."""
    width = min(layout.width for layout in layouts)
    for each in given:
        if isinstance(each, int) and each >= width:
            return f"names dimension {each}, but {model} has dimensions 0 to {width - 1}."
        if all(layout.find(each) is None for layout in layouts):
            first, last = layouts[0].address(0), layouts[-1].address(layouts[-1].width - 1)
            return (
                f"names {each}, but the dimensions read are {first} to {last}. Check its site and its layer."
            )
    return (
        f"names {' and '.join(map(str, given))}, in different layers. Add --joint to search those together."
    )
