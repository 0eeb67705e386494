"""An SAE's weights, from any library's file: states to features, and back."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import embedding_bag

from probing.encoders.sae.files import Sae
from probing.encoders.sae.libraries import QwenScope
from probing.errors import DimprobeError, first_line

_NEEDED = {"jumprelu": ("b_enc", "threshold"), "gated": ("b_gate", "b_mag", "r_mag")}
_RENAMED = {
    "encoder.bias": "b_enc",
    "decoder.bias": "b_dec",
    "decoder_bias": "b_dec",
    "bias": "b_dec",
    "gate_bias": "b_gate",
    "mag_bias": "b_mag",
}
_TRANSPOSED = {"encoder.weight": "w_enc", "decoder.weight": "w_dec"}
_DAMAGE = (OSError, EOFError, KeyError, ValueError, TypeError, AttributeError, RuntimeError)


def read_weights(sae: Sae, device: torch.device) -> dict[str, Tensor]:
    """The SAE's weights in float32, under SAELens's names in lower case."""
    try:
        stored = {name.lower(): tensor for name, tensor in _load(sae.weights).items()}
        weights = {name: tensor.float() for name, tensor in _needed(sae, stored).items()}
        if sae.gates_by_decoder:
            weights["threshold"] = weights["threshold"] / weights["w_dec"].norm(dim=1).clamp(min=1e-30)
        if (factor := _input_factor(sae, stored, len(weights["b_dec"]))) != 1:
            weights["w_enc"] = weights["w_enc"] * factor
            weights |= {name: weights[name] / factor for name in ("w_dec", "b_dec")}
        if wrong := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
            raise ValueError(f"{wrong[0]} is not finite")
    except DimprobeError:
        raise
    except pickle.UnpicklingError:
        raise DimprobeError(
            f"{sae.weights} is damaged, or holds objects other than tensors, and loading those could run code. "
            "Download it again, or save only its state_dict.",
            field="sae",
        ) from None
    except (*_DAMAGE, SafetensorError, zipfile.BadZipFile) as error:
        raise DimprobeError(
            f"{sae.weights} does not hold the weights of a {sae.activation} SAE ({type(error).__name__}: "
            f"{first_line(error)}). Copy or download it again.",
            field="sae",
        ) from None
    weights["w_dec"] = weights["w_dec"].contiguous()  # Decoding gathers its rows.
    return {name: tensor.to(device) for name, tensor in weights.items()}


def _load(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
    if path.suffix == ".pt":
        return torch.load(path, map_location="cpu", weights_only=True)
    return safetensors.torch.load_file(path)


def _needed(sae: Sae, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    transposed = {"w_enc": "w_enc", "w_dec": "w_dec"} if sae.library == QwenScope.name else _TRANSPOSED
    weights = {_RENAMED.get(name, name): tensor for name, tensor in stored.items()}
    weights |= {ours: stored[theirs].T for theirs, ours in transposed.items() if theirs in stored}
    inputs, width = weights["w_enc"].shape
    for name in stored:
        if name.endswith("log_jumprelu_threshold"):
            weights["threshold"] = stored[name].float().exp()
    if sae.threshold is not None:
        weights["threshold"] = torch.tensor(sae.threshold)
    if sae.activation == "jumprelu" and weights["threshold"].ndim == 0:
        if weights["threshold"] < 0:
            raise ValueError("its training ended before it had a threshold")
        weights["threshold"] = weights["threshold"].expand(width)
    if sae.activation in ("topk", "groupmax") and not 0 < sae.k <= width:
        raise ValueError(f"k is {sae.k}, of {width} features")
    shapes = {"w_enc": (inputs, width), "w_dec": (width, inputs), "b_dec": (inputs,)}
    shapes |= dict.fromkeys(_NEEDED.get(sae.activation, ("b_enc",)), (width,))
    if wrong := [name for name, shape in shapes.items() if weights[name].shape != shape]:
        raise ValueError(f"{wrong[0]} has the wrong shape")
    return {name: weights[name].detach() for name in shapes}


def _input_factor(sae: Sae, stored: dict[str, Tensor], inputs: int) -> float:
    """The factor by which every state was multiplied in training."""
    if (
        sae.normalisation == "unscaled_embedding"
    ):  # Gemma multiplies its embeddings by the root of their width.
        return inputs**-0.5
    if sae.normalisation != "average_norm":
        return 1
    kept = (
        float(value) for name, value in stored.items() if name.startswith("dataset_average_activation_norm.")
    )
    if not (average := sae.average_norm or next(kept, None)):
        raise DimprobeError(
            f"{sae.name} needs a scaling factor that is not in its folder. Load it in SAELens, which knows the "
            "factor, and save it from there.",
            field="sae",
        )
    return inputs**0.5 / average


# How many dense features are computed at once. Each block waits for the GPU once, unless the SAE is top-k.
_BLOCK_CELLS = {"cpu": 2**24, "cuda": 2**28}


class Dictionary:
    """A loaded SAE. It computes in float32, whatever the model's precision."""

    def __init__(self, sae: Sae, input_width: int, device: torch.device, model_has_layer_norm: bool) -> None:
        self.sae, self.input_width = sae, input_width
        # TransformerLens centres only where the model's norm would take the mean away in any case.
        self._centres = sae.centred and model_has_layer_norm
        self._weights = read_weights(sae, device)
        trained_on, self.width = self._weights["w_enc"].shape
        if trained_on != input_width:
            raise DimprobeError(
                f"{sae.name} takes {trained_on} dimensions, and this site of the model has {input_width}. Use the "
                "model and the site that it was trained on.",
                field="sae",
            )
        self.block_rows = max(1, _BLOCK_CELLS.get(device.type, _BLOCK_CELLS["cpu"]) // self.width)
        self._scales = self._weights["w_dec"].norm(dim=1).clamp(min=1e-30) if sae.scales_by_decoder else None

    def prepared(self, states: Tensor) -> Tensor:
        """The model's states as the SAE saw them in training."""
        states = states.to(self._weights["w_enc"])
        return states - states.mean(-1, keepdim=True) if self._centres else states

    def fire(self, inputs: Tensor) -> Tensor:
        """The features as a sparse tensor, (inputs, features).

        It is in input order, not coalesced, and may hold zeros.
        """
        sae, sizes = self.sae, self._sizes(inputs)
        if sae.activation == "topk":
            values, features = sizes.topk(sae.k, sorted=False)
        elif sae.activation == "groupmax":
            values, features = sizes.unflatten(1, (sae.k, -1)).max(2)
            features = features + torch.arange(0, self.width, self.width // sae.k, device=features.device)
        else:
            cells = sizes.nonzero().T
            return torch.sparse_coo_tensor(cells, sizes[*cells], sizes.shape, check_invariants=False)
        cells = torch.stack([torch.arange(values.numel(), device=values.device) // sae.k, features.flatten()])
        return torch.sparse_coo_tensor(cells, values.flatten(), sizes.shape, check_invariants=False)

    def encode(self, inputs: Tensor) -> Tensor:
        """The features as a coalesced sparse tensor, (inputs, features)."""
        fired = self.fire(inputs)
        is_kept = fired._values() != 0
        cells, values = fired._indices()[:, is_kept], fired._values()[is_kept]
        return torch.sparse_coo_tensor(cells, values, fired.shape, check_invariants=False).coalesce()

    def decode(self, fired: Tensor, inputs: Tensor) -> Tensor:
        """The reconstruction of `inputs`, whose own norms undo the SAE's normalisation."""
        (rows, features), values = fired._indices(), fired._values()
        starts = torch.searchsorted(rows.contiguous(), torch.arange(len(inputs), device=rows.device))
        values = values if self._scales is None else values / self._scales[features]
        sums = embedding_bag(features, self._weights["w_dec"], starts, mode="sum", per_sample_weights=values)
        shift, scale = self._normalisation(inputs)
        return (sums + self._weights["b_dec"]) * scale + shift

    def decode_change(self, changes: Tensor, features: Tensor, inputs: Tensor) -> Tensor:
        """How the reconstruction moves when these features change by so much."""
        changes = changes if self._scales is None else changes / self._scales[features]
        return changes @ self._weights["w_dec"][features] * self._normalisation(inputs)[1]

    def _sizes(self, inputs: Tensor) -> Tensor:
        """Every feature's activation, before any top-k choice."""
        sae, weights = self.sae, self._weights
        shift, scale = self._normalisation(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            products = ((inputs - shift) / scale - weights["b_dec"] * sae.subtracts_bias) @ weights["w_enc"]
        if sae.activation == "gated":
            sizes = (products * weights["r_mag"].exp() + weights["b_mag"]).relu()
            return sizes * (products + weights["b_gate"] > 0)
        sizes = products.add_(weights["b_enc"]).relu_()
        if self._scales is not None:
            sizes = sizes * self._scales
        return sizes * (sizes > weights["threshold"]) if sae.activation == "jumprelu" else sizes

    def _normalisation(self, inputs: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if self.sae.normalisation == "layer_norm":
            return inputs.mean(1, keepdim=True), inputs.std(1, keepdim=True) + 1e-5
        if self.sae.normalisation == "constant_norm_rescale":
            return 0, inputs.norm(dim=1, keepdim=True).clamp(min=1e-30) / self.input_width**0.5
        return 0, 1
