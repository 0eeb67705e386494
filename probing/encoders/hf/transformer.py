"""A Hugging Face model as an encoder. Only a miss in the cache imports torch and transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from probing.data.dataset import UNUSED, Dataset
from probing.data.inputs import Inputs, Spans
from probing.data.media import Media
from probing.data.values import OFTEN, conflicting, numbered
from probing.devices import may_have_gpu, resolve_device
from probing.encoders.encoder import (
    Address,
    Encoder,
    Objective,
    Site,
    Store,
    Vectors,
    check_medium,
    choose_layers,
)
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.sae.files import Sae
from probing.errors import DimprobeError
from probing.io.disk import Answer, digest_of, remembered
from probing.probe.prefilter import RunningSums
from probing.progress import Progress
from probing.schema.fields import Medium
from probing.schema.probe_request import PINNED_DATE, Layers, Pooling, Precision, TextFormat, VectorsType
from probing.schema.results import Result
from probing.wording import listing

if TYPE_CHECKING:
    from probing.encoders.hf.borrowed import BorrowedModel
    from probing.encoders.hf.lens import Lens
    from probing.encoders.hf.models import LanguageModel, Model
    from probing.encoders.hf.preprocessing import Preprocessor
    from probing.encoders.hf.runner import Runner
    from probing.encoders.hf.streaming import Stream
    from probing.encoders.hf.subtokens import SpanTokenizer


@dataclass(frozen=True)
class Transformer(Encoder):
    weights: "Checkpoint | BorrowedModel" = field(compare=False)
    pooling: Pooling = "mean"
    precision: Precision = "float32"
    start_token: bool = True
    vectors_type: VectorsType = "float32"
    text_format: TextFormat = field(default_factory=TextFormat)
    untrained_seed: int | None = None
    """With a seed, the weights are random."""
    device: str = field(default="auto", compare=False)

    has_subtokens: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.weights.name + ("" if self.untrained_seed is None else " (untrained)")

    @property
    def revision(self) -> str:
        return self.weights.revision

    @property
    def layers(self) -> list[int]:
        return list(range(self._fact("depth", lambda model: model.depth) + 1))

    def identity(self) -> dict[str, Any]:
        key = self.weights.fingerprint() if isinstance(self.weights, Checkpoint) else self.weights.cache_key
        return {
            **super().identity(),
            "text_format": self.text_format.model_dump(),
            "revision": key,
            "precision": self._precision,
        }

    def is_known(self) -> bool:
        return isinstance(self.weights, Checkpoint) or self.weights.is_known

    def is_stored(self) -> bool:
        return isinstance(self.weights, Checkpoint)

    def neuron_site(self) -> str | None:
        return self._fact("site of neurons", lambda model: model.neuron_site())

    def medium(self) -> Medium:
        return self._fact("medium", lambda model: model.medium)

    def recorded(self) -> dict[str, Any]:
        return {
            "text_format": self.text_format,
            "pooling": self.pooling,
            "start_token": self.start_token,
            "precision": self._precision,
        }

    def sites(self, layers: Layers, component: str | None = None, sae: Sae | None = None) -> list[Site]:
        if sae:
            return [self._site_of(sae, layers, component)]
        component = component or "residual"
        owner = self.name if component == "residual" else f"The site {component}"
        return [Site(layer, component) for layer in choose_layers(layers, self._layers_of(component), owner)]

    def namer(self, site: Site) -> Callable[[int], str]:
        kind, _, path = site.component.partition(":")
        if kind == "experts" and not site.sae:
            shape = self._fact(["experts", site.layer], lambda model: model.experts_at(site.layer))
            return (
                partial(_name_among_experts, site.layer, *shape)
                if shape
                else f"L{site.layer}.mlp.{{}}".format
            )
        if site.sae or not (path or kind == "attention"):
            return f"L{site.layer}.{'sae' if site.sae else kind}.{{}}".format
        if path:
            return f"{path.replace('*', str(site.layer - 1))}.{{}}".format
        width = self._fact(["head width", site.layer], lambda model: model.head_width(site.layer))
        return lambda dimension: f"L{site.layer}.head{dimension // width}.{dimension % width}"

    def encode(self, spans: Spans, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        return self._stream(spans, sites, progress).encode(store, progress)

    def sums(self, spans: Any, sites: Sequence[Site], weights: Any, progress: Progress) -> list[RunningSums]:
        """Running sums for each site, under sparse `weights` of shape (spans, cells).

        No vector leaves the model's device.
        """
        return self._stream(spans.wanting(weights.nonzero()[0]), sites, progress).sum(weights, progress)

    def widths(self, sites: Sequence[Site], progress: Progress) -> dict[Site, int] | None:
        if any(site.sae for site in sites):
            return None
        widths = self._fact(
            ["widths", [(site.component, site.layer) for site in sites]],
            lambda _: list(self._runner(sites, progress).widths(sites).values()),
        )
        return dict(zip(sites, widths, strict=True))

    def sae_widths(self, sites: Sequence[Site], progress: Progress) -> dict[Site, int]:
        return {site: each.width for site, each in self._runner(sites, progress).dictionaries(sites).items()}

    def without_subtokens(self, spans: Any) -> list[int]:
        """The spans that would get no vector."""
        return self._fact(
            ["without sub-tokens", spans.digest], lambda _: self.tokenizer().without_subtokens(spans)
        )

    def too_long(self, spans: Spans) -> list[int]:
        return self._fact(
            ["too long", self.start_token, spans.digest],
            lambda _: self.tokenizer().too_long(spans),
        )

    def tokenizer(self) -> "SpanTokenizer":
        """The one way from a text to this model's input."""
        return self._model().tokenizer(self.start_token).reading(self.text_format)

    def has_chat_template(self) -> bool:
        return self._model().tokenizer().has_template

    def in_conversation(self) -> "Transformer":
        """The encoder with every text going through the chat template."""
        template = self.weights.template_revision()
        return replace(
            self, text_format=self.text_format.model_copy(update={"template": template, "date": PINNED_DATE})
        )

    def reading_corpus(self, texts: Inputs) -> "Transformer":
        # For a probe of conversations, a plain text becomes the user's turn, and has no reply to pool.
        if self.text_format.template is None or texts.as_texts().conversations:
            return self.reading(texts)
        return replace(self, text_format=self.text_format.model_copy(update={"tokens": "user"})).reading(
            texts
        )

    def reading(self, spans: Inputs) -> "Transformer":
        if not isinstance(spans, Spans):
            return self._for_media().reading(spans)
        return (self.as_templated() if self.are_templated(spans) else self)._reading(spans)

    def _for_media(self) -> "MediaTransformer":
        return MediaTransformer(**{each.name: getattr(self, each.name) for each in fields(self)})

    def as_templated(self) -> "Transformer":
        """The encoder for texts that are in the model's format already."""
        read_once = {"chat": False, "special_tokens": True, "template": None, "date": None}
        return replace(self, text_format=self.text_format.model_copy(update=read_once))

    def are_templated(self, spans: Spans) -> bool:
        # Special tokens come in brackets. Most data has none, and then needs no tokenizer.
        starts = [text.lstrip()[:50] for text in spans.written or ()]
        if spans.conversations or 2 * sum(text.startswith(("<", "[")) for text in starts) <= len(starts):
            return False
        return self._fact(
            ["templated", digest_of(starts)], lambda model: model.tokenizer().are_templated(starts)
        )

    def _reading(self, spans: Spans) -> "Transformer":
        asked = self.text_format
        if not (asked.chat or spans.conversations or asked.template is not None):
            if asked.tokens != "all":
                raise DimprobeError(
                    "Only a conversation has speakers. Add --chat, or give a column of messages.",
                    field="tokens",
                )
            if asked.template_options:
                raise DimprobeError(
                    "Only a chat template has options. Add --chat, or give a column of messages.",
                    field="template_options",
                )
            if asked.special_tokens and spans.written is None:
                raise DimprobeError(
                    "Words are always read as text. Leave out --special-tokens.", field="special_tokens"
                )
            return self
        if spans.written != spans.forms:
            raise DimprobeError(
                "A chat template is for whole texts, and these examples are words or spans. Leave out --chat.",
                field="chat",
            )
        if asked.special_tokens:
            raise DimprobeError(
                "Within a message, a special token always stays text. Leave out --special-tokens.",
                field="special_tokens",
            )
        return self.in_conversation()

    def doubts(self, texts: Sequence[str], remedy: str) -> list[str]:
        # Special tokens come in brackets. Most data has none, and then needs no tokenizer.
        if not (suspects := [text for text in texts if "<" in text or "[" in text]):
            return []
        counts = self._fact(
            ["spelt out", digest_of(suspects)], lambda _: self.tokenizer().spelt_out(suspects)
        )
        spelt = f"The texts spell out {sum(counts.values()):,} special tokens ({listing(list(counts), 3)})"
        return [f"{spelt}, which are read as ordinary characters. {remedy}"] if counts else []

    def vetted(self, dataset: Dataset) -> Dataset:
        if self.text_format.template is not None:
            dataset = self._without_silent_conversations(dataset)
            self._check_distinct(dataset)
        doubts = self.doubts(
            dataset.spans.as_texts().written or (), "To read them as special, add --special-tokens."
        )
        dataset = replace(dataset, warnings=(*dataset.warnings, *doubts))
        return dataset if self.text_format == TextFormat() else self.showing_input(dataset)

    def _without_silent_conversations(self, dataset: Dataset) -> Dataset:
        if any(reason.endswith("too long for the model") for reason in dataset.skipped):
            # A conversation cannot be read in windows, so the model must not meet those that were dropped.
            spans = dataset.spans.as_texts()
            dataset = replace(dataset, spans=spans.blanked(self.too_long(spans)))
        speaker = self.text_format.tokens
        silent = np.isin(np.arange(len(dataset.spans)), self.without_subtokens(dataset.spans))
        if silent.all() and speaker in ("user", "assistant"):
            raise DimprobeError(
                f"No conversation has a turn by the {speaker}. Choose other tokens, or add --chat for the place where "
                "an answer would begin.",
                field="tokens",
            )
        return dataset.without_spans(silent, f"no turn by the {speaker}")

    def _check_distinct(self, dataset: Dataset) -> None:
        """Refuse a template that drops what tells conversations with different labels apart."""
        spans = dataset.spans.as_texts()
        if not any(
            own.tools or any(each.extras for each in own.messages) for own in spans.conversations.values()
        ):
            return
        inputs = np.array(
            self._fact(["inputs", spans.digest], lambda _: self.tokenizer().input_numbers(spans))
        )
        labels = numbered(map(id, dataset.labels))
        if (
            share := (conflicting(inputs, labels) & ~conflicting(numbered(spans.forms), labels)).mean()
        ) >= OFTEN:
            raise DimprobeError(
                f"The chat template of {self.name} drops the reasoning or the tools, so {share:.0%} of the "
                "conversations read the same as one with another label. Use a model whose template prints them, or "
                "write them into the messages' content.",
                field="model",
            )

    def showing_input(self, dataset: Dataset) -> Dataset:
        spans, first = dataset.spans.as_texts(), int(np.argmax(dataset.split != UNUSED))
        marked = self._fact(
            ["marked", self.start_token, self.pooling, spans.digest, first],
            lambda _: self.tokenizer().marked(spans, first, self.pooling),
        )
        note = f"The first example's sub-tokens, with those that are pooled in ⟦ ⟧: {marked}"
        return dataset if note in dataset.notes else dataset.noting(note)

    def as_recorded(self, result: Result, *, strict: bool) -> tuple[Encoder, list[str]]:
        if result.medium != "text":
            return self._for_media(), []
        encoder = self if result.text_format.template is None else self.in_conversation()
        if strict and encoder.text_format.template != result.text_format.template:
            raise DimprobeError(
                f"The chat template of {self.name} has changed since the probe was fitted. Restore it, or probe again.",
                field="model",
            )
        assumed = "The result does not record its pooling, so the default, mean, was assumed."
        return encoder, [] if result.pooling else [assumed]

    def untrained(self, seed: int) -> Encoder:
        return replace(self, untrained_seed=seed)

    def objective(self) -> Objective:
        return self._model().predicts or super().objective()

    def language_model(self, progress: Progress) -> "LanguageModel":
        model = self._model()
        loaded = model.language_model(self.objective(), self.device, self._weights_type, progress)
        return replace(loaded, runner=loaded.runner.at(self._precision), tokenizer=self.tokenizer())

    def lens(
        self, addresses: Sequence[Address], progress: Progress, loaded: "Runner | None" = None
    ) -> "Lens":
        from probing.encoders.hf.lens import Lens  # noqa: PLC0415

        model = self._model()
        runner = loaded or self._runner([each.site for each in addresses], progress)
        tokenizer = self.tokenizer()
        return Lens(
            addresses,
            runner.at(self._precision),
            tokenizer,
            self.pooling,
            model.unembedding(runner, progress),
        )

    def causal(self) -> "Transformer":
        return self if self._model().predicts == "causal" else super().causal()

    @cached_property
    def _precision(self) -> str:
        """The one that the model runs in here. A model in memory that is in half precision stays so."""
        if not isinstance(self.weights, Checkpoint) and (self.weights.half_type or self.precision == "auto"):
            return self.weights.half_type or "float32"
        if self.precision not in ("auto", "tf32"):
            return self.precision
        if not (may_have_gpu(self.device) and resolve_device(self.device).type == "cuda"):
            return "float32"
        if self.precision == "auto":
            return self._fact("half type", lambda model: model.half_type) or "float32"
        return self.precision

    @property
    def _weights_type(self) -> str:
        return "float32" if self._precision == "tf32" else self._precision

    def _runner(self, sites: Sequence[Site], progress: Progress) -> "Runner":
        deepest = max((site.layer for site in sites), default=0)
        return self._model().runner(self.device, self._weights_type, progress, deepest)

    def _stream(self, spans: Inputs, sites: Sequence[Site], progress: Progress) -> "Stream":
        from probing.encoders.hf.streaming import Stream  # noqa: PLC0415

        if self.untrained_seed is None:
            runner = self._runner(sites, progress)
        else:
            runner = self._model().untrained_runner(
                self.untrained_seed, self.device, self._weights_type, progress
            )
        preprocessor = self._preprocessor(spans, sites, runner)
        return Stream(
            self.name,
            runner.at(self._precision),
            preprocessor,
            sites,
            self.pooling,
            self.vectors_type,
            may_overlap=self.is_stored(),
        )

    def _preprocessor(self, inputs: Inputs, sites: Sequence[Site], runner: "Runner") -> "Preprocessor":
        from probing.encoders.hf.preprocessing import TextPreprocessor  # noqa: PLC0415

        check_medium(self.name, self.medium(), inputs.medium)
        return TextPreprocessor(inputs.as_texts(), self.tokenizer(), self.pooling, sites)

    def _layers_of(self, component: str) -> list[int]:
        path = component.partition(":")[2]
        if path and "*" not in path:
            return [self._fact(["layer of", path], lambda model: model.layer_of(path))]
        return self.layers if component == "residual" else self.layers[1:]

    def _site_of(self, sae: Sae, layers: Layers, asked: str | None) -> Site:
        """The SAE's own site, with which the request must agree. Where its files name none, the request's."""
        sae.check_model(self.name)
        component = sae.component or asked or "residual"
        available = self._layers_of(component)
        own = [sae.layer] if sae.layer is not None else available if len(available) == 1 else layers
        if isinstance(own, str) or len(own) != 1:
            raise DimprobeError(
                f"Nothing in {sae.name} says where it belongs. Give its site and its one layer.",
                field="layers",
            )
        place = f"{sae.name} belongs to {component} at layer {own[0]}"
        if own[0] not in available:
            raise DimprobeError(
                f"{place}, which {self.name} lacks. Use the model that it was trained on.", field="sae"
            )
        if asked not in (None, component) or not (isinstance(layers, str) or set(layers) == set(own)):
            raise DimprobeError(f"{place}. Leave out the site and the layer.", field="sae")
        return Site(own[0], component, sae)

    def _fact(self, question: object, of: "Callable[[Model], Answer]") -> Answer:
        key = self.revision if isinstance(self.weights, Checkpoint) else self.weights.cache_key
        return remembered([question, key, self.text_format.model_dump()], lambda: of(self._model()))

    def _model(self) -> "Model":
        from probing.encoders.hf.models import stored_model  # noqa: PLC0415

        return (
            stored_model(self.weights, self.revision + (self.text_format.template or ""))
            if isinstance(self.weights, Checkpoint)
            else self.weights
        )


class MediaTransformer(Transformer):
    """A model of pictures or of sound. Whatever needs its tokenizer is refused."""

    def recorded(self) -> dict[str, Any]:
        return {"medium": self.medium(), "pooling": self.pooling, "precision": self._precision}

    def reading(self, spans: Inputs) -> "Transformer":
        check_medium(self.name, self.medium(), spans.medium)
        for option in self.text_format.model_dump(exclude_defaults=True):
            raise DimprobeError(f"{option} is for text. Leave it out for {spans.medium}.", field=option)
        return self

    def vetted(self, dataset: Dataset) -> Dataset:
        return dataset

    def showing_input(self, dataset: Dataset) -> Dataset:
        return dataset

    def without_subtokens(self, spans: Any) -> list[int]:
        return []

    def classes(self) -> list[str]:
        """The names of the model's outputs. Raises if it is no classifier."""
        if not (classes := self._model().classes):
            raise DimprobeError(
                f"Ablation needs a loss for the labels, and {self.name} is not a classifier. Use one whose classes "
                "they are, such as microsoft/resnet-50.",
                field="model",
            )
        return classes

    def classifier(self, progress: Progress) -> "Runner":
        return self._model().classifier(self.device, progress)

    def lens(self, addresses: Sequence[Address], progress: Progress, loaded: "Runner | None" = None) -> Any:
        from probing.encoders.hf.media import MediaLens  # noqa: PLC0415

        runner = loaded or self._runner([each.site for each in addresses], progress)
        return MediaLens(addresses, runner.at(self._precision))

    def _preprocessor(self, inputs: Inputs, sites: Sequence[Site], runner: "Runner") -> "Preprocessor":
        from probing.encoders.hf.media import MediaPreprocessor  # noqa: PLC0415

        check_medium(self.name, self.medium(), inputs.medium)
        return MediaPreprocessor(cast(Media, inputs), runner.collator, self.pooling)


def _name_among_experts(layer: int, experts: int, width: int, index: int) -> str:
    if index < experts * width:
        return f"L{layer}.expert{index // width}.{index % width}"
    return f"L{layer}.shared.{index - experts * width}"
