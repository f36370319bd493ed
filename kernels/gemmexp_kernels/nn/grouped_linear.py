"""GroupedLinear: one projection of a mixture of experts, trained in low precision."""

import torch

from gemmexp_kernels import backends
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe
from gemmexp_kernels.nn.linear_function import linear
from gemmexp_kernels.nn.recipe_module import RecipeModule, check_input, check_sizes
from gemmexp_kernels.splits import Splits


class GroupedLinear(RecipeModule):
    """y_g = x_g weight[g]^T + bias[g] for each group of consecutive rows, with all three GEMMs in `recipe`.

    With `fuse_wgrad_accumulation` the weight gradient is added into `weight.main_grad` (fp32 unless you set it
    yourself) by the GEMM's own kernel, and `weight.grad` stays None.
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
        super().__init__(recipe, fuse_wgrad_accumulation, backend)
        if min(groups, in_features, out_features) < 1:
            raise ValueError(f"sizes must be positive, not {groups} groups of {out_features} x {in_features}")
        check_sizes(self.recipe, {"in_features": in_features}, {"out_features": out_features})
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.weight = torch.nn.Parameter(torch.empty(groups, out_features, in_features, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(groups, out_features)) if bias else None
        self._add_scaling()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does."""
        bound = self.in_features**-0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)
        self._forget()

    def forward(self, x: torch.Tensor, m_splits: Splits, is_first_microbatch: bool | None = None) -> torch.Tensor:
        """x [..., in_features], whose rows are sorted by group; `m_splits` counts each group's rows.

        `is_first_microbatch=True` quantizes the weights, keeps them, and makes the next fused gradient overwrite
        `main_grad`. False reuses the kept weights without checking that they are current. None keeps nothing.
        """
        check_input(x, self.in_features, self.weight)
        rows = x.reshape(-1, self.in_features)
        splits = split_rules.checked(m_splits, self.groups, len(rows))
        if x.is_cuda and backends.choose(self.backend, x.device, self.recipe.x) != "reference":
            splits = split_rules.on_device(splits, x.device)
        y = linear(self, rows, self.weight, self.bias, splits, is_first_microbatch)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, recipe={self._recipe_text()}"
