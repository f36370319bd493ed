"""Importing this module lets transformers' `from_pretrained` load a model that `convert` froze."""

import copy
from collections import defaultdict
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmexp_kernels.nn import plans
from gemmexp_kernels.nn.frozen_weight import FrozenWeight
from gemmexp_kernels.nn.recipe_module import RecipeModule
from gemmexp_kernels.nn.swap import swap
from gemmexp_kernels.quantizers.scaled import DelayedScaling

__all__: list[str] = []

_METHOD: Any = "gemmexp"


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    """config.json's `quantization_config`. Each group has a `recipe`, `frozen`, and the names of its `modules`."""

    def __init__(self, groups: list[dict[str, Any]], quant_method: str = _METHOD) -> None:
        self.quant_method, self.groups = _METHOD, groups


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: _Config
    requires_calibration = True  # which means only that it loads nothing but converted checkpoints
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for group in self.quantization_config.groups:
            recipes = dict.fromkeys(group["modules"], plans.from_data(group["recipe"]))
            for layer in swap(model, recipes, "auto").values():
                if group["frozen"]:
                    layer.freeze()
        _untie_frozen(model)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """transformers sets the saved buffers directly, and leaves the others unfilled."""
        for module in model.modules():
            if isinstance(module, FrozenWeight):
                module.pack()
            elif isinstance(module, DelayedScaling):
                module._previous.copy_(module.multiplier)
                module._mailboxes.zero_()


def record(model: Any) -> None:
    """Notes in the config what was converted. With nothing frozen, the model still saves as a 16-bit checkpoint."""
    groups = defaultdict(list)
    for name, layer in model.named_modules():
        if isinstance(layer, RecipeModule):
            groups[layer.recipe, bool(layer.frozen)].append(name)
    if any(frozen for _, frozen in groups):
        listed = [
            {"recipe": plans.as_data(key[0]), "frozen": key[1], "modules": names} for key, names in groups.items()
        ]
        # Models built from one config share it.
        _own_config(model).quantization_config = _Config(listed)
        _untie_frozen(model)


def _own_config(model: Any) -> Any:
    shared, own = model.config, copy.copy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
    return own


def _untie_frozen(model: Any) -> None:
    """A frozen head has its own copy of the embedding."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            gone = {
                f"{name}.weight"
                for name, layer in part.named_modules(remove_duplicate=False)
                if isinstance(layer, RecipeModule) and layer.frozen
            }
            for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
                if ties := getattr(part, attribute, None):
                    setattr(part, attribute, {key: to for key, to in ties.items() if not gone & {key, to}})
