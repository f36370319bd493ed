"""What the modules share: quantized weights that last for some microbatches, delayed scales, and fused gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from gemmexp_kernels import checkpointing
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe, as_recipe, is_mixed, name_of
from gemmexp_kernels.gradients import WeightGradient
from gemmexp_kernels.nn.frozen_weight import FrozenWeight
from gemmexp_kernels.packed import prepack
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized, describe
from gemmexp_kernels.quantizers.api import quantize, quantize_dual
from gemmexp_kernels.quantizers.scaled import DelayedScaling, state_for_call


class Copies(NamedTuple):
    """Quantized weights [..., out, in], and their transpose if an input gradient needs it."""

    w: Quantized
    w_t: Quantized | None = None


class RecipeModule(torch.nn.Module):
    """A subclass has one or more weights. Each has a prefix, which goes before "x", "w" and "dy" in `scaling`."""

    _transposed = False
    """The parameters are [..., in, out], as some that `convert` takes over are."""

    def __init__(self, recipe: Recipe | str, fuse_wgrad_accumulation: bool, backend: Backend) -> None:
        super().__init__()
        self.recipe, self.fuse_wgrad_accumulation = as_recipe(recipe), fuse_wgrad_accumulation
        self.backend: Backend = backend
        self.scaling, self.frozen = torch.nn.ModuleDict(), torch.nn.ModuleDict()
        self.seed: int | None = None
        self._cached: list[Copies] | None = None
        self._restarts = False

    def freeze(self) -> Self:
        """Quantizes the weights for good, into `frozen`, and lets go of the parameters. 16-bit recipes keep theirs.

        If the recipe has a `dy`, gradients still pass through to the input.
        """
        if self.frozen or self.recipe.w.bits == 16:
            return self
        frozen = {prefix: FrozenWeight(weight, self.recipe, self.backend) for prefix, weight in self._weights().items()}
        for prefix, name in self._weight_names().items():
            delattr(self, name)
            # Saved under a name of its own, which transformers' rules for renaming and splitting weights do not match.
            self.frozen[prefix + "w"] = vars(self)[name] = frozen[prefix]
            if self.scaling:
                del self.scaling[prefix + "w"]
        self._cached = None
        return self

    def _weight_names(self) -> dict[str, str]:
        """By prefix."""
        return {"": "weight"}

    def _weights(self) -> dict[str, Tensor]:
        """By prefix, each as [groups, out, in] or [out, in]."""
        return {prefix: upright(getattr(self, name), self._transposed) for prefix, name in self._weight_names().items()}

    def _recipe_text(self) -> str:
        return name_of(self.recipe) or str(self.recipe)

    def _add_scaling(self) -> None:
        recipe = self.recipe
        formats = {"x": recipe.x, "w": recipe.w, "dy": recipe.dy} if recipe.amax_history else {}
        options: Any = {"amax_history": recipe.amax_history, "margin": recipe.margin, "backend": self.backend}
        self.scaling = torch.nn.ModuleDict(
            {
                prefix + operand: DelayedScaling(
                    format, **options, groups=weight.shape[:-2].numel(), device=weight.device
                )
                for prefix, weight in self._weights().items()
                for operand, format in formats.items()
                if format
            }
        )

    def _forget(self) -> None:
        for scaling in self.scaling.values():
            scaling.reset_parameters()  # type: ignore[operator]
        self._cached = None

    def _copies(self, is_first: bool | None, transposed: list[bool]) -> list[Copies]:
        """Of each weight, for one forward pass."""
        again, weights = checkpointing.is_recomputation(), self._weights()
        kept = self._cached if is_first is not None and (again or not is_first) else None
        self._cached, copies = None, []
        for index, (prefix, weight) in enumerate(weights.items()):
            if kept and (kept[index].w_t is not None or not transposed[index]):
                copies.append(kept[index])
            elif isinstance(weight, FrozenWeight):
                w, needed = weight.quantized, transposed[index] and self.recipe.dy
                w_t = quantize(w.dequantize().mT, w.format, backend=self.backend) if needed else None
                copies.append(Copies(w, w_t))
            elif self.scaling:
                batch = weight[None] if weight.ndim == 2 else weight
                made = self.scaling[prefix + "w"](batch, transposed[index], again=again or kept is not None)
                made = made if transposed[index] else (made,)
                copies.append(Copies(*(each[0] if weight.ndim == 2 else each for each in made)))
            else:
                copies.append(copies_of(weight, self.recipe, transposed[index], self.backend))
        self._cached = None if is_first is None else copies
        if is_first and not again and self.fuse_wgrad_accumulation and checkpointing.may_get_gradients():
            self._restarts = self._restarts or any(parameter.requires_grad for parameter in self.parameters())
        return copies

    def _scaling_state(self, name: str, again: bool = False) -> list[Tensor] | None:
        return state_for_call(self.scaling[name], again) if self.scaling else None  # type: ignore[arg-type]

    def _gradients(self, weights: list[Any], transposed: bool) -> list[WeightGradient | None]:
        """Where one backward pass puts each parameter's gradient. None stands for one that needs none."""
        if not self.fuse_wgrad_accumulation:
            return [fresh_gradient(weight, transposed) for weight in weights]
        # Whichever microbatch's backward comes first overwrites, so that their order does not matter.
        gradients = [None if weight is None else _main_grad(weight, self._restarts, transposed) for weight in weights]
        self._restarts = False
        return gradients

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cached": None}

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._cached = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cached = None
        super()._load_from_state_dict(*args, **kwargs)


def upright(weight: Tensor, transposed: bool) -> Tensor:
    """[..., out, in], as a frozen weight always is."""
    return weight.mT if transposed and not isinstance(weight, FrozenWeight) else weight


def copies_of(weight: Tensor, recipe: Recipe, transposed: bool, backend: Backend) -> Copies:
    if transposed:
        return Copies(*quantize_dual(weight, recipe.w, backend=backend))
    w = quantize(weight, recipe.w, backend=backend)
    needs_packing = is_mixed(recipe.x, recipe.w) and weight.is_cuda and backend in ("auto", "hopper")
    return Copies(prepack(w, recipe.x) if needs_packing else w)


def fresh_gradient(weight: Tensor | None, transposed: bool) -> WeightGradient | None:
    return None if weight is None else WeightGradient(weight.new_empty(weight.shape), False, transposed)


def _main_grad(weight: Any, restarts: bool, transposed: bool) -> WeightGradient:
    fresh = getattr(weight, "main_grad", None) is None
    if fresh:
        weight.main_grad = weight.new_empty(weight.shape, dtype=torch.float32)
    return WeightGradient(weight.main_grad, not (fresh or restarts), transposed)


def rounding_seed(recipe: Recipe, seed: int | None, device: torch.device) -> Tensor | None:
    """For one backward pass."""
    if not recipe.stochastic_rounding:
        return None
    return torch.randint(2**32, (), device=device) if seed is None else torch.full((), seed % 2**32, device=device)


def check_sizes(recipe: Recipe, summed_forward: dict[str, int], summed_backward: dict[str, int]) -> None:
    for name, size in (summed_forward | (summed_backward if recipe.dy else {})).items():
        if reason := recipe.w.why_not(size):
            raise ValueError(f"{name} must be even: {reason}")


def check_input(x: Tensor, width: int, weight: Tensor) -> None:
    fits = isinstance(x, Tensor) and x.dtype in FLOAT_NAMES and x.shape[-1:] == (width,)
    if not fits or x.device != weight.device:
        raise ValueError(f"x must be bf16, fp16 or fp32 [..., {width}] on {weight.device}, not {describe(x)}")
    if weight.dtype not in FLOAT_NAMES:
        raise ValueError(f"the weights must be bf16, fp16 or fp32, not {weight.dtype}")


def check_trainable(recipe: Recipe, *inputs: Tensor | None) -> None:
    if recipe.dy is None and any(needs_gradient(each) for each in inputs):
        raise backward_error(recipe)


def backward_error(recipe: Recipe) -> ValueError:
    formats = f"x in {recipe.x.name}, w in {recipe.w.name}"
    return ValueError(f"this recipe ({formats}) has no backward pass, since it has no dy: use torch.no_grad()")


def needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def output_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
