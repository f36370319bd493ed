"""Linear: `torch.nn.Linear` in low precision."""

import torch
from torch import Tensor

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe
from gemmexp_kernels.nn.linear_function import linear
from gemmexp_kernels.nn.recipe_module import RecipeModule, check_input, check_sizes


class Linear(RecipeModule):
    """y = x weight^T + bias, with all three GEMMs in `recipe`. The other options are as in `GroupedLinear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        recipe: Recipe | str = "bf16",
        fuse_wgrad_accumulation: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(recipe, fuse_wgrad_accumulation, backend)
        if min(in_features, out_features) < 1:
            raise ValueError(f"sizes must be positive, not {out_features} x {in_features}")
        check_sizes(self.recipe, {"in_features": in_features}, {"out_features": out_features})
        self.in_features, self.out_features = in_features, out_features
        self.weight = torch.nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(out_features)) if bias else None
        self._add_scaling()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does."""
        bound = self.in_features**-0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)
        self._forget()

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """[..., in_features]. `is_first_microbatch` is as in `GroupedLinear`."""
        check_input(input, self.in_features, self.weight)
        y = linear(self, input.reshape(-1, self.in_features), self.weight, self.bias, None, is_first_microbatch)
        return y if input.ndim == 2 else y.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, recipe={self._recipe_text()}"
