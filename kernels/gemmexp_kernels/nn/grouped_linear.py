"""GroupedLinear: the experts of a mixture-of-experts layer, trained in low precision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch.autograd.function import once_differentiable

from gemmexp_kernels import backends, checkpointing, grouped_gemm, grouped_wgrad
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe, as_recipe
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized, describe
from gemmexp_kernels.quantizers.api import quantize, quantize_dual, quantize_grouped
from gemmexp_kernels.quantizers.scaled import DelayedScaling
from gemmexp_kernels.splits import Splits


class GroupedLinear(torch.nn.Module):
    """y_g = x_g weight[g]^T + bias[g] for each group of consecutive rows, with all three products in `recipe`.

    With `fuse_wgrad_accumulation` the weight gradient is added into `weight.main_grad` (fp32 unless you set it
    yourself) by the product's own kernel, and `weight.grad` stays None.
    A delayed recipe's state is in `scaling`, and in the `state_dict`. Stochastic rounding draws a seed from
    PyTorch's generator for each backward pass, unless you set `seed`.
    """

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        *,
        recipe: Recipe | str = "bf16",
        bias: bool = True,
        fuse_wgrad_accumulation: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(groups, in_features, out_features) < 1:
            raise ValueError(f"sizes must be positive, not {groups} groups of {out_features} x {in_features}")
        recipe = as_recipe(recipe)
        for name, size in {"in_features": in_features, "out_features": out_features if recipe.dy else 0}.items():
            if reason := recipe.w.why_not(size):
                raise ValueError(f"{name} must be even: {reason}")
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.recipe, self.fuse_wgrad_accumulation = recipe, fuse_wgrad_accumulation
        self.backend: Backend = backend
        self.weight = torch.nn.Parameter(torch.empty(groups, out_features, in_features, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(groups, out_features)) if bias else None
        delayed = {"x": recipe.x, "w": recipe.w, "dy": recipe.dy} if recipe.amax_history else {}
        options: Any = {"amax_history": recipe.amax_history, "margin": recipe.margin, "groups": groups}
        self.scaling = torch.nn.ModuleDict(
            {name: DelayedScaling(f, **options, backend=backend, device=device) for name, f in delayed.items() if f}
        )
        self.seed: int | None = None
        self._cached: tuple[Quantized, Quantized | None] | None = None
        self._restarts = False
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does."""
        bound = self.in_features**-0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)
        for scaling in self.scaling.values():
            cast(DelayedScaling, scaling).reset_parameters()
        self._cached = None

    def forward(self, x: torch.Tensor, m_splits: Splits, is_first_microbatch: bool | None = None) -> torch.Tensor:
        """x [..., in_features], whose rows are sorted by group; `m_splits` counts each group's rows.

        `is_first_microbatch=True` quantizes the weights, keeps them, and makes the next fused gradient overwrite
        `main_grad`. False reuses the kept weights without checking that they are current. None keeps nothing.
        """
        if x.dtype not in FLOAT_NAMES or x.shape[-1:] != (self.in_features,) or x.device != self.weight.device:
            wanted = f"bf16, fp16 or fp32 [..., {self.in_features}] on {self.weight.device}"
            raise ValueError(f"x must be {wanted}, not {describe(x)}")
        if self.weight.dtype not in FLOAT_NAMES:
            raise ValueError(f"the weights must be bf16, fp16 or fp32, not {self.weight.dtype}")
        rows = x.reshape(-1, self.in_features)
        splits = split_rules.checked(m_splits, self.groups, len(rows))
        if x.is_cuda and backends.choose(self.backend, x.device, self.recipe.x) != "reference":
            splits = split_rules.on_device(splits, x.device)
        training, kind, again = torch.is_grad_enabled(), x.device.type, checkpointing.is_recomputation()
        if training and (x.requires_grad or self.weight.requires_grad) and self.recipe.dy is None:
            raise ValueError(f"this recipe ({self.recipe.x.name}) has no backward pass: use torch.no_grad()")
        step = _Step(
            self,
            splits,
            *self._quantized_weights(is_first_microbatch, training and x.requires_grad, again),
            out_dtype=torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype,
            wants_wgrad=training and self.weight.requires_grad,
            is_recomputation=again,
        )
        if is_first_microbatch and not again and self.weight.requires_grad and checkpointing.may_get_gradients():
            self._restarts = True
        y = _GroupedLinear.apply(rows, self.weight, self.bias, step)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, recipe={self.recipe}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cached": None}

    def _quantized_weights(
        self, is_first: bool | None, transposed: bool, again: bool
    ) -> tuple[Quantized, Quantized | None]:
        kept = is_first is not None and (again or not is_first)
        weights = self._cached if kept else None
        if weights is None or (transposed and weights[1] is None):
            had_other, self._cached = weights is not None, None
            if self.scaling:
                made = self.scaling["w"](self.weight, transposed, again=again or had_other)
            else:
                made = (quantize_dual if transposed else quantize)(self.weight, self.recipe.w, backend=self.backend)
            weights = made if transposed else (made, None)
        self._cached = None if is_first is None else weights
        return weights

    def _quantized_rows(
        self, name: str, x: torch.Tensor, splits: Splits, columnwise: bool, again: bool = False
    ) -> tuple[Quantized, Any]:
        """The recipe's "x" or "dy"."""
        if self.scaling:
            made = self.scaling[name](x, columnwise, splits, again)
            return made if columnwise else (made, None)
        recipe, seed = self.recipe, None
        if name == "dy" and recipe.stochastic_rounding:
            seed = torch.randint(2**32, (), device=x.device) if self.seed is None else self.seed
        options: Any = {"columnwise": columnwise, "hadamard": recipe.hadamard, "seed": seed, "backend": self.backend}
        return quantize_grouped(x, getattr(recipe, name), splits, **options)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._cached = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cached = None
        super()._load_from_state_dict(*args, **kwargs)


@dataclass(frozen=True)
class _Step:
    layer: GroupedLinear
    splits: Splits
    w: Quantized
    w_t: Quantized | None
    out_dtype: torch.dtype
    wants_wgrad: bool
    is_recomputation: bool

    def product(self, rows: Quantized, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        fast, backend = self.layer.recipe.fast_accumulation, self.layer.backend
        return grouped_gemm(
            rows, w, self.splits, bias=bias, out_dtype=out_dtype, fast_accumulation=fast, backend=backend
        )


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, step: _Step) -> Any:
        # 16-bit weights may be the parameter's own memory. Saving them lets autograd notice if it changes.
        aliased = step.w_t.codes if step.w_t is not None and step.w_t.scales is None else None
        rowwise, kept = step.layer._quantized_rows("x", x, step.splits, step.wants_wgrad, step.is_recomputation)
        ctx.save_for_backward(*((kept.codes, kept.scales, kept.tensor_scale) if kept else (None,) * 3), aliased)
        ctx.step, ctx.weight, ctx.x_dtype = step, weight, x.dtype
        return step.product(rowwise, step.w, bias, step.out_dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        step: _Step = ctx.step
        # The gradient of a sum or a mean arrives as one expanded value.
        dy, dx, dw, db = dy.contiguous(), None, None, None
        codes, scales, tensor_scale, _ = ctx.saved_tensors
        if step.wants_wgrad or ctx.needs_input_grad[0]:
            rowwise, columnwise = step.layer._quantized_rows("dy", dy, step.splits, step.wants_wgrad)
        if step.wants_wgrad:
            x = Quantized(codes, scales, step.layer.recipe.x, tensor_scale)
            dw = _weight_gradient(step, ctx.weight, columnwise, x)
        if ctx.needs_input_grad[0] and step.w_t is not None:
            dx = step.product(rowwise, step.w_t, None, ctx.x_dtype)
        if ctx.needs_input_grad[2]:
            db = _bias_gradient(step, dy)
        return dx, dw, db, None


def _weight_gradient(step: _Step, weight: Any, dy: Quantized, x: Quantized) -> torch.Tensor | None:
    backend = step.layer.backend
    if not step.layer.fuse_wgrad_accumulation:
        return grouped_wgrad(dy, x, step.splits, weight.new_empty(weight.shape), accumulate=False, backend=backend)
    fresh = getattr(weight, "main_grad", None) is None
    if fresh:
        weight.main_grad = weight.new_empty(weight.shape, dtype=torch.float32)
    # Whichever microbatch's backward comes first overwrites, so that their order does not matter.
    grouped_wgrad(dy, x, step.splits, weight.main_grad, accumulate=not (fresh or step.layer._restarts), backend=backend)
    step.layer._restarts = False
    return None


def _bias_gradient(step: _Step, dy: torch.Tensor) -> torch.Tensor:
    if not len(dy):
        return dy.new_zeros(len(step.splits), dy.shape[1])
    if backends.choose_memory_bound(step.layer.backend, dy.device, step.layer.recipe.x) == "reference":
        return torch.stack([dy[rows].sum(0, dtype=torch.float32) for rows in split_rules.row_ranges(step.splits)])
    from gemmexp_kernels.nn.column_sums import column_sums

    with backends.on(dy.device):
        return column_sums(dy, step.splits)
