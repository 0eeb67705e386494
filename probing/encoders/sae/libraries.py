"""What each library's configuration says of an SAE and of its place in a model."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, ClassVar

from probing.errors import DimprobeError

Place = tuple[str | None, int | None]
"""A component and a layer, as far as they are known."""
NOWHERE: Place = (None, None)

_HOOKS = {
    "hook_resid_pre": ("residual", 0),
    "hook_resid_mid": ("residual_mid", 1),
    "hook_resid_post": ("residual", 1),
    "mlp.hook_post": ("mlp", 1),
    "attn.hook_z": ("attention", 1),
    "hook_mlp_out": ("mlp_output", 1),
    "hook_attn_out": ("attention_output", 1),
}
_EMBEDDINGS = ("embed_in", "embed_tokens", "wte", "hook_embed")


def place_of_hook(name: str) -> Place:
    """The place that a TransformerLens hook name or a module's path stands for."""
    if hook := re.fullmatch(r"blocks\.(\d+)\.(.*hook_.*)", name):
        component, shift = _HOOKS.get(hook[2], (None, 0))
        return (component, int(hook[1]) + shift) if component else NOWHERE
    if block := re.fullmatch(r"(?:\w+\.)*(?:layers?|h|block)\.(\d+)((?:\.\w+)*)", name):
        return f"module:{name}" if block[2] else "residual", int(block[1]) + 1
    return (f"module:{name}", 0) if name.endswith(_EMBEDDINGS) else NOWHERE


def place_of_folder(origin: str) -> Place:
    """The place that a path stands for: one of Gemma Scope's, or a folder named after a module."""
    if not (layer := re.search(r"(?:^|/)layer_(\d+)", origin)):
        return place_of_hook(PurePosixPath(origin).name)
    sites = {"res": "residual", "mlp": "mlp_output", "att": "attention"}
    named = re.findall(r"-(?:res|mlp|att)\b|resid_post|mlp_out|attn_out", origin)
    return sites[named[-1].lstrip("-")[:3]] if named else None, int(layer[1]) + 1


def at_any_layer(component: str) -> str:
    """A component's name without its layer, for comparing sites across layers. The embeddings count as the residual."""
    if component.endswith(_EMBEDDINGS):
        return "residual"
    return re.sub(r"\.\d+\b", ".*", component, count=1)


Fields = dict[str, Any]
"""Keyword arguments of an `Sae`."""


@dataclass(frozen=True)
class Library:
    """One SAE, as its library describes it. An error's message is a phrase that follows the SAE's name."""

    name: ClassVar[str]
    weights: ClassVar[str]
    """The pattern of that file's name."""
    is_placed_by_path: ClassVar[bool] = False
    """Whether `place` can do without the configuration."""

    cfg: dict[str, Any]
    path: PurePosixPath
    """The end of the weights' path, where they were first saved."""

    @property
    def origin(self) -> str:
        return str(self.path.parent)

    def place(self) -> Place:
        raise NotImplementedError

    def encoding(self) -> Fields:
        """What turns a state into features. Stored results hold its hash, so it changes only with the features."""
        raise NotImplementedError

    def remarks(self) -> Fields:
        """The other fields, which are not hashed."""
        return {}


class SaeLens(Library):
    name, weights = "SAELens", r"sae_weights\.safetensors"

    _ARCHITECTURES: ClassVar = {"standard": "relu", "jumprelu": "jumprelu", "topk": "topk", "gated": "gated"}
    # SAELens's own list of releases overrides the files of these.
    _CENTRED = "GPT2-Small-SAEs-Reformatted|GPT2-Small-Feature-Splitting|gpt2-small-mlp-out-saes"
    _RESCALED = r"Mistral-7B-Residual-Stream-SAEs|mistral_7b_layer_\d+$"
    _KNOWN_RAW = r"pythia-70m-deduped__\w+-sm|\b\w+-(res|mlp|att)-sm$"
    # Models whose residual TransformerLens does not centre. In Gemma it also finds no value biases to fold.
    _WITHOUT_BIASES = "gemma|llama|mi[sx]tral"
    _WITH_RMS_NORM = rf"{_WITHOUT_BIASES}|qw(en|q)|\byi-|phi-[34]|\bt5|mamba"

    @property
    def _said(self) -> dict[str, Any]:
        # Before version 6 the keys are flat, and the first versions name them otherwise.
        return {**self.cfg, **(self.cfg.get("metadata") or {})}

    @property
    def _hook(self) -> str | None:
        return self._said.get("hook_name") or self._said.get("hook_point")

    @property
    def _processing(self) -> dict[str, Any]:
        """What TransformerLens was asked to do to the model's weights."""
        return self._said.get("model_from_pretrained_kwargs") or {}

    def place(self) -> Place:
        return place_of_hook(self._hook) if self._hook else NOWHERE

    def encoding(self) -> Fields:
        cfg, component = self._said, self.place()[0]
        _ = cfg["d_in"]
        function = cfg.get("activation_fn_str") or cfg.get("activation_fn") or "relu"
        architecture = "topk" if function == "topk" else cfg.get("architecture", "standard")
        if (
            architecture not in self._ARCHITECTURES
            or function not in ("relu", "topk")
            or cfg.get("finetuning_scaling_factor")
            or (cfg.get("activation_fn_kwargs") or {}).get("signed")
        ):
            raise DimprobeError(
                f"is a {architecture} SAE with {function}, or a signed or fine-tuned one. Use one of: "
                f"{', '.join(self._ARCHITECTURES)}."
            )
        if self._normalisation() not in ("none", "layer_norm", "constant_norm_rescale"):
            raise DimprobeError(
                f"has normalize_activations = {self._normalisation()}, which needs a scaling factor that is not in its "
                "folder. Load it in SAELens, fold the factor into the weights, and save it again."
            )
        if self._hook and (
            not component or cfg.get("hook_head_index", cfg.get("hook_point_head_index")) is not None
        ):
            raise DimprobeError(
                f"reads {self._hook}, or one head of it, which dimprobe cannot. Use an SAE of the residual, the MLP "
                "or all heads."
            )
        if self._value_biases_matter() and self._processing.get("fold_value_biases"):
            raise DimprobeError(
                "was trained with fold_value_biases, on heads' outputs that lack their value biases, and the model's "
                "own have them. Use an SAE of hook_attn_out."
            )
        return {
            "activation": self._ARCHITECTURES[architecture],
            "k": int(cfg.get("k") or cfg["activation_fn_kwargs"]["k"]) if architecture == "topk" else 0,
            "subtracts_bias": bool(cfg.get("apply_b_dec_to_input", True)),
            "normalisation": self._normalisation(),
            "scales_by_decoder": bool(cfg.get("rescale_acts_by_decoder_norm")),
            "centred": bool(self._centring()),
            "start_token": cfg.get("prepend_bos"),
            "model": cfg.get("model_name"),
        }

    def remarks(self) -> Fields:
        is_old, doubts = "metadata" not in self.cfg, []
        if self._centring() is None:
            doubts.append(
                "does not say whether it was trained on TransformerLens's centred states, and is given the model's "
                "own. If it was, set center_writing_weights in its model_from_pretrained_kwargs."
            )
        if is_old and self._value_biases_matter() and "fold_value_biases" not in self._processing:
            doubts.append(
                "does not say whether it was trained with TransformerLens's fold_value_biases. If it was, its features "
                "here are wrong; if not, set that to false in its model_from_pretrained_kwargs."
            )
        if is_old and self._is_of("^mistral-7b$") and self._normalisation() == "none":
            doubts.append(
                "is given states that are not normalised. If it is from JoshEngels/Mistral-7B-Residual-Stream-SAEs, "
                "set its normalize_activations to constant_norm_rescale."
            )
        page = self._said.get("neuronpedia_id")
        return {
            "context_size": self._said.get("context_size"),
            "neuronpedia_id": page if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(page), re.ASCII) else None,
            "doubts": doubts,
        }

    def _is_of(self, models: str) -> bool:
        return bool(re.search(models, self._said.get("model_name") or "", re.IGNORECASE))

    def _normalisation(self) -> str:
        if "metadata" not in self.cfg and re.search(self._RESCALED, self.origin):
            return "constant_norm_rescale"
        return self._said.get("normalize_activations") or "none"

    def _value_biases_matter(self) -> bool:
        return self.place()[0] == "attention" and not self._is_of(self._WITHOUT_BIASES)

    def _centring(self) -> bool | None:
        """Whether the SAE was trained on a centred residual. None if nothing tells."""
        if self.place()[0] in ("mlp", "attention"):
            return False
        is_old = "metadata" not in self.cfg
        if is_old and re.search(self._CENTRED, self.origin):
            return True
        if "center_writing_weights" in self._processing or not is_old:
            return bool(self._processing.get("center_writing_weights"))
        # A copy of gpt2-small-res-jb, under any name: the versions that wrote hook_point centred by default.
        if "hook_point" in self.cfg and self._is_of("^gpt2(-small)?$"):
            return True
        # Centring changes no feature of these, and the revisions in stored results have it.
        if self._normalisation() == "layer_norm" or self._is_of(self._WITH_RMS_NORM):
            return True
        return False if re.search(self._KNOWN_RAW, self.origin) else None


class Sparsify(Library):
    name, weights, is_placed_by_path = "sparsify", r"sae\.safetensors", True

    @property
    def _transcodes(self) -> bool:
        # Before there was a key for it, only transcoders had a skip connection.
        return bool(self.cfg.get("transcode", self.cfg.get("skip_connection")))

    def place(self) -> Place:
        component, layer = place_of_folder(self.origin)
        return f"input:{self.path.parent.name}" if component and self._transcodes else component, layer

    def encoding(self) -> Fields:
        cfg = self.cfg
        if cfg.get("signed") or cfg.get("activation", "topk") not in ("topk", "groupmax"):
            raise DimprobeError(
                "is signed, or has an activation other than topk and groupmax. Use another SAE."
            )
        if self._transcodes and not self.place()[0]:
            raise DimprobeError(
                "is a transcoder whose folder is not named after its module, as in layers.3.mlp. Rename it."
            )
        return {
            "activation": cfg.get("activation", "topk"),
            "k": int(cfg["k"]),
            "subtracts_bias": not cfg.get("transcode"),
            "reconstructs": not self._transcodes,
        }

    def remarks(self) -> Fields:
        if (
            self.cfg.get("skip_connection") is False
            and "transcode" not in self.cfg
            and self.origin.endswith(".mlp")
        ):
            return {
                "doubts": [
                    "is from a version of sparsify whose transcoders look like SAEs, and is read as an SAE. If it is "
                    "a transcoder, set its skip_connection to true; if not, its transcode to false."
                ]
            }
        return {}


class GemmaScope(Library):
    name, weights, is_placed_by_path = "Gemma Scope", r"params\.(npz|safetensors)", True

    @property
    def _reads_embeddings(self) -> bool:
        return bool(re.search(r"(^|/)embedding(/width_[^/]*(/[^/]*)?)?$", self.origin))

    def place(self) -> Place:
        if hook := re.fullmatch(r"(.*)\.(in|out)put", self.cfg.get("hf_hook_point_in", "")):
            component, layer = place_of_hook(hook[1])
            return f"input:{hook[1]}" if hook[2] == "in" else component, layer
        return ("residual", 0) if self._reads_embeddings else place_of_folder(self.origin)

    def encoding(self) -> Fields:
        if re.search("transcoder|clt|crosscoder", self.origin) or self.cfg.get("type", "sae") != "sae":
            raise DimprobeError("is one of Gemma Scope's transcoders. Use one of its SAEs.")
        fields = {"activation": "jumprelu", "subtracts_bias": False, "start_token": True}
        return fields | ({"normalisation": "unscaled_embedding"} if self._reads_embeddings else {})

    def remarks(self) -> Fields:
        return {"model": self.cfg.get("model_name"), "context_size": 1024}


class DictionaryLearning(Library):
    """SAEBench's SAEs are of this library too."""

    name, weights = "dictionary_learning", r"ae\.pt"

    _CLASSES: ClassVar[dict[str, Fields]] = {
        # Its loader gives the decoder unit rows.
        "AutoEncoder": {"activation": "relu", "scales_by_decoder": True},
        "AutoEncoderNew": {"activation": "relu", "subtracts_bias": False},
        "AutoEncoderTopK": {"activation": "topk"},
        "GatedAutoEncoder": {"activation": "gated"},
        "JumpReluAutoEncoder": {"activation": "jumprelu", "subtracts_bias": False},
        "BatchTopKSAE": {"activation": "jumprelu"},
        "MatryoshkaBatchTopKSAE": {"activation": "jumprelu"},
    }

    @property
    def _buffer(self) -> dict[str, Any]:
        return self.cfg.get("buffer") or {}

    def place(self) -> Place:
        # The name is free text. Only these follow TransformerLens's hooks.
        name = self.cfg["trainer"].get("submodule_name") or ""
        if hook := re.fullmatch(r"(resid_post|mlp_out|attn_out)_layer_(\d+)", name):
            return place_of_hook(f"blocks.{hook[2]}.hook_{hook[1]}")
        block = self.cfg["trainer"].get("layer")
        return None, block + 1 if isinstance(block, int) else None

    def encoding(self) -> Fields:
        trainer = self.cfg["trainer"]
        if (kind := trainer["dict_class"]) not in self._CLASSES or self._buffer.get("io", "out") != "out":
            raise DimprobeError(
                f"is a {kind}, or does not read a module's output. Use one of: {', '.join(self._CLASSES)}."
            )
        return self._CLASSES[kind] | {"k": int(trainer["k"]) if kind == "AutoEncoderTopK" else 0}

    def remarks(self) -> Fields:
        return {"model": self.cfg["trainer"].get("lm_name"), "context_size": self._buffer.get("ctx_len")}


class QwenScope(Library):
    name, weights, is_placed_by_path = "Qwen Scope", r"layer\d+\.sae\.pt", True

    @property
    def _said(self) -> dict[str, Any]:
        """The text that may say where the SAE belongs.

        A file downloaded alone still has its repository's name in its path.
        """
        named = re.search(r"SAE-Res-([^/]+)-W\d+K-L0_(\d+)", self.origin)
        return ({"base_model": named[1], "k": named[2]} if named else {}) | self.cfg

    def place(self) -> Place:
        return "residual", int(re.findall(r"\d+", self.path.name)[0]) + 1

    def encoding(self) -> Fields:
        kind, hook = self.cfg.get("model_type", "topk_sae"), self.cfg.get("hook_point", "resid_post")
        if (kind, hook) != ("topk_sae", "resid_post"):
            raise DimprobeError(f"is a {kind} of {hook}. Use one of Qwen Scope's TopK SAEs of the residual.")
        return {"activation": "topk", "k": int(self._said["k"]), "subtracts_bias": False}

    def remarks(self) -> Fields:
        return {"model": self._said.get("base_model")}


class LlamaScope(Library):
    name, weights = "Llama Scope", r"final\.safetensors"

    _MODELS: ClassVar = {
        "Llama3_1-8B": "Llama-3.1-8B",
        "Llama-Scope-R1-Distill": "DeepSeek-R1-Distill-Llama-8B",
    }

    def place(self) -> Place:
        return place_of_hook(self.cfg["hook_point_in"])

    def encoding(self) -> Fields:
        cfg, hook = self.cfg, self.cfg["hook_point_in"]
        norm = cfg.get("norm_activation", "dataset-wise")
        if (
            not self.place()[0]
            or (cfg.get("hook_point_out") or hook) != hook
            or cfg.get("act_fn", "jumprelu").lower() != "jumprelu"
            or norm not in ("dataset-wise", "inference")
            or cfg.get("use_glu_encoder")
            or cfg.get("apply_decoder_bias_to_pre_encoder")
        ):
            raise DimprobeError(
                "is a transcoder, or is not encoded as Llama Scope's published SAEs are. Use one of those: R, M or A."
            )
        is_first_series = bool(re.fullmatch(self.weights, self.path.name))
        fields = {
            "activation": "jumprelu",
            "subtracts_bias": False,
            "start_token": True,
            "normalisation": "average_norm" if norm == "dataset-wise" else "none",
            "gates_by_decoder": bool(cfg.get("sparsity_include_decoder_norm", is_first_series)),
        }
        if not is_first_series:  # The later one keeps both numbers with its weights.
            return fields
        average = float(cfg["dataset_average_activation_norm"]["in"])
        # The threshold is in the model's units, and the weights in normalised ones.
        threshold = cfg["jump_relu_threshold"] * (
            cfg["d_model"] ** 0.5 / average if norm == "dataset-wise" else 1
        )
        return fields | {"average_norm": average, "threshold": float(threshold)}

    def remarks(self) -> Fields:
        model = next((model for release, model in self._MODELS.items() if release in self.origin), None)
        return {"model": model, "context_size": 1024}


LIBRARIES = (SaeLens, Sparsify, GemmaScope, DictionaryLearning, QwenScope, LlamaScope)


def library_of(weights: str) -> type[Library] | None:
    """The library that names its weights like this, if any."""
    return next((library for library in LIBRARIES if re.fullmatch(library.weights, weights)), None)


def described(cfg: dict[str, Any], path: PurePosixPath) -> Library:
    # Llama Scope's later series names its weights as SAELens does.
    library = LlamaScope if "hook_point_in" in cfg else library_of(path.name)
    assert library
    return library(cfg, path)
