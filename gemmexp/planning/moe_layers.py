"""A model's routed experts as whole layers, for op=moe: n is one expert's width, and k the hidden size."""

from collections.abc import Mapping

from gemmexp.config.job import Settings
from gemmexp.models.catalog import Layer
from gemmexp.spec.errors import InputError


def whole_layers(settings: Settings) -> Mapping[str, Layer]:
    """A down-projection gives both sizes. The layers of a catalog that has none are taken as they are."""
    model = settings.model
    if not (model.experts or settings.groups or settings.splits):
        cure = "choose one that has, or give shapes=[NAME:WIDTH:HIDDEN], groups= and top_k="
        raise InputError(f"op=moe needs routed experts, and model {model.name} has none; {cure}")
    routed = {name: layer for name, layer in model.layers.items() if name in model.routed or not model.experts}
    downs = {name: layer for name, layer in routed.items() if "down" in name}
    return {_name(name): _whole(layer) for name, layer in downs.items()} or routed


def activation_of(settings: Settings) -> str:
    return settings.activation or (not settings.shapes and settings.model.activation) or "swiglu"


def _name(down: str) -> str:
    return down.replace("_down", "").replace("down", "experts")


def _whole(down: Layer) -> Layer:
    return down.model_copy(update={"n": down.k, "k": down.n, "split": down.split and "n", "routed": True})
