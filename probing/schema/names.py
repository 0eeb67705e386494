"""The names of dimensions. Our layers count from 1, and those of papers and TransformerLens from 0."""

import re
from collections.abc import Sequence
from typing import Any

from probing.errors import DimprobeError

_INDEX = r"[.:\[ ]?(\d+)\]?"
# Each pattern's first number is a block's, from 0.
_OTHER_SPELLINGS = {
    r"L(\d+)[._]?N(\d+)": "mlp.{}",
    r"L(\d+)[._]?H(\d+)": "head{}",
    rf"blocks\.(\d+)\.mlp\.hook_post{_INDEX}": "mlp.{}",
    rf"blocks\.(\d+)\.hook_resid_post{_INDEX}": "residual.{}",
    rf"blocks\.(\d+)\.attn\.hook_z{_INDEX}": "head{}",
    r"blocks\.(\d+)\.attn\.hook_z[.:\[](\d+)[.,] ?(\d+)\]?": "head{}.{}",
}
_OWN = re.compile(
    r"L(?P<layer>\d+)\.(?P<site>mlp|residual|sae|head|expert|shared)(?P<unit>\d*)(?P<index>\.\d+)?"
)
_SITES = {"head": "attention", "expert": "experts", "shared": "experts"}


def own_spelling(name: str) -> str:
    """Our name for a dimension: L4.mlp.669 for L3N669. Any other text stays as it is."""
    for pattern, place in _OTHER_SPELLINGS.items():
        if found := re.fullmatch(pattern, name.strip(), re.IGNORECASE):
            block, *indices = map(int, found.groups())
            return f"L{block + 1}.{place.format(*indices)}"
    return name


def papers_spelling(name: str) -> str | None:
    """What a paper would call one of our neurons: L3N669 for L4.mlp.669."""
    found = re.fullmatch(r"L(\d+)\.mlp\.(\d+)", name)
    return found and f"L{int(found[1]) - 1}N{found[2]}"


def is_name(text: str) -> bool:
    """Whether this says a dimension's layer and site."""
    return _OWN.fullmatch(own_spelling(text)) is not None


def is_head(name: str) -> bool:
    return re.fullmatch(r"L\d+\.head\d+", own_spelling(name)) is not None


def place_of(names: Sequence[str]) -> dict[str, Any]:
    """The `site` and the `layers` of a request that reads these dimensions."""
    found = []
    for name in names:
        if not (parts := _OWN.fullmatch(own_spelling(name))):
            raise DimprobeError(
                f"{name!r} is not a dimension's name. Write it as L4.mlp.669, or with layers from 0 as L3N669 or "
                "blocks.3.mlp.hook_post.669.",
                field="dimensions",
            )
        found.append(parts)
    sites = {_SITES.get(each["site"], each["site"]) for each in found}
    if "experts" in sites:  # That site also holds the neurons of any layer that has no experts.
        sites.discard("mlp")
    if len(sites) > 1:
        raise DimprobeError(
            f"These are at {' and '.join(sorted(sites))}. Name one site's at a time.", field="dimensions"
        )
    return {
        "site": None if sites == {"sae"} else sites.pop(),
        "layers": sorted({int(each["layer"]) for each in found}),
    }
