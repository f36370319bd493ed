"""Experts: the routed experts of a mixture-of-experts layer, from the router's choices to their weighted sum."""

from typing import Any

import torch
from torch import Tensor

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe, as_recipe
from gemmexp_kernels.moe.activation import ACTIVATIONS
from gemmexp_kernels.nn import experts_function, foreign_experts
from gemmexp_kernels.nn.experts_function import Layout
from gemmexp_kernels.nn.recipe_module import RecipeModule, check_sizes


class Experts(RecipeModule):
    """y[t] = sum over j of top_k_weights[t, j] down(activation(gate_up(x[t]))), with expert top_k_index[t, j].

    `gate_up_proj` is [experts, 2 intermediate, hidden], with the gates first, or [experts, intermediate, hidden] for
    "relu2", which has no gate. `down_proj` is [experts, hidden, intermediate]. The biases are `gate_up_proj_bias` and
    `down_proj_bias`. `fuse_wgrad_accumulation`, `scaling` and `seed` are as in `GroupedLinear`.

    `expert_parallel_size` says that about one choice in so many is of an expert here. It only picks the kernels.
    """

    def __init__(
        self,
        experts: int,
        hidden: int,
        intermediate: int,
        *,
        recipe: Recipe | str = "bf16",
        activation: str = "swiglu",
        bias: bool = False,
        expert_parallel_size: int = 1,
        fuse_wgrad_accumulation: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(recipe, fuse_wgrad_accumulation, backend)
        if min(experts, hidden, intermediate) < 1:
            raise ValueError(f"sizes must be positive, not {experts} experts of {hidden} x {intermediate}")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
        if not isinstance(expert_parallel_size, int) or expert_parallel_size < 1:
            raise ValueError(f"expert_parallel_size is a number of ranks, 1 or more, not {expert_parallel_size!r}")
        check_sizes(self.recipe, {"hidden": hidden, "intermediate": intermediate}, {})
        self.num_experts, self.hidden, self.intermediate = experts, hidden, intermediate
        self._layout = Layout(ACTIVATIONS[activation], expert_parallel_size=expert_parallel_size)

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(experts, *shape, device=device, dtype=dtype))

        width = self._layout.activation.halves * intermediate
        self.gate_up_proj, self.down_proj = parameter(width, hidden), parameter(hidden, intermediate)
        self.gate_up_proj_bias = parameter(width) if bias else None
        self.down_proj_bias = parameter(hidden) if bias else None
        self._add_scaling()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does."""
        for parameter, fan_in in zip(self._layout.parameters(self), (self.hidden, self.intermediate) * 2, strict=True):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)
        self._forget()

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        is_first_microbatch: bool | None = None,
    ) -> Tensor:
        """[..., hidden], and the router's choices and their weights [..., top_k].

        A choice that is no expert's index, such as -1, adds nothing. `is_first_microbatch` is as in `GroupedLinear`.
        """
        call = hidden_states, top_k_index, top_k_weights, is_first_microbatch
        return experts_function.experts(self, self._layout, self.recipe, self.backend, *call)

    @staticmethod
    def register(recipe: Recipe | str = "bf16", name: str = "gemmexp", *, backend: Backend = "auto") -> str:
        """Lets transformers run its own experts modules in `recipe`, with `experts_implementation=name`."""
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(name, foreign_experts.implementation(as_recipe(recipe), backend))
        return name

    def extra_repr(self) -> str:
        sizes = f"experts={self.num_experts}, hidden={self.hidden}, intermediate={self.intermediate}"
        bias = self.down_proj_bias is not None
        return f"{sizes}, activation={self._layout.activation}, bias={bias}, recipe={self._recipe_text()}"

    def _weight_names(self) -> dict[str, str]:
        return {"up_": self._layout.up_name, "down_": "down_proj"}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Also takes transformers' other layouts: `up_proj` for no gate, and weights that are [experts, in, out]."""
        up, down, activation = prefix + self._layout.up_name, prefix + "down_proj", self._layout.activation
        for suffix in ("", "_bias") if activation.halves == 1 else ():
            if f"{prefix}up_proj{suffix}" in state:
                state[up + suffix] = state.pop(f"{prefix}up_proj{suffix}")
        own = [weight.shape for weight in self._layout.parameters(self)[:2]]  # type: ignore[union-attr]
        given = [state[name].shape for name in (up, down) if name in state]
        if given != own and given == [(experts, columns, rows) for experts, rows, columns in own]:
            state[up], state[down] = state[up].mT.contiguous(), state[down].mT.contiguous()
            if activation == ACTIVATIONS["swiglu_clamped"]:
                # gpt-oss alternates gates and ups.
                for name in {up, f"{up}_bias"} & state.keys():
                    state[name] = torch.cat((state[name][:, ::2], state[name][:, 1::2]), 1)
        super()._load_from_state_dict(state, prefix, *args)
