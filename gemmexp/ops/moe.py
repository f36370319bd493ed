"""The MoE op: m tokens of size k, each sent to `top_k` experts of width n. Local expert g gets `splits[g]` rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmexp.ops import grouped
from gemmexp.ops.data import PROBE
from gemmexp.ops.gemm import why_not_summed
from gemmexp.ops.workload import Decode, Draw, Result, Signs, Tensors, Workload, Wrong, with_margin
from gemmexp.planning.ops import up_width
from gemmexp.spec.case import Case
from gemmexp_kernels import Recipe
from gemmexp_kernels.quantized import describe


def _gated(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda pre: function(*pre.chunk(2, -1))


def _clamped(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "swiglu": _gated(lambda gate, up: F.silu(gate) * up),
    "geglu": _gated(lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    "swiglu_clamped": _gated(_clamped),
    "relu2": lambda pre: pre.relu().square(),
}


@dataclass(frozen=True)
class LayerFwdInputs:
    """16-bit x [m, k]; the router's int32 `top_k_index` and fp32 `top_k_weights` [m, top_k]; and 16-bit parameters.

    An index of -1 is another rank's expert. `w_up` is [groups, 2 n, k] with the gates first, or [groups, n, k] for
    "relu2", and `w_down` is [groups, k, n]. The call takes `is_first`, quantizes the weights if that is true, and
    returns y [m, k]. It must find each expert's rows from `top_k_index`, which changes after it is prepared.
    """

    x: Tensor
    top_k_index: Tensor
    top_k_weights: Tensor
    w_up: Tensor
    w_down: Tensor
    bias_up: Tensor | None
    bias_down: Tensor | None
    activation: str
    recipe: Recipe


@dataclass(frozen=True)
class LayerStepInputs(LayerFwdInputs):
    """Also dy [m, k]. The call returns (y, dx, dweights, dw_up, dw_down), and then (db_up, db_down) if there are any.

    dweights is fp32. The parameters' gradients are in `grad_dtype`, and sum the calls since the last `is_first`.
    """

    dy: Tensor
    grad_dtype: torch.dtype
    seed: int | None = None


class _Pass(NamedTuple):
    """One expert's forward pass. Its `choices` index the flattened [m, top_k]."""

    group: int
    choices: Tensor
    tokens: Tensor
    weights: Tensor
    pre: Tensor
    a: Tensor
    out: Tensor


class LayerFwd(grouped.LayerFwd):
    chained_gemms = 2

    @classmethod
    def why_not(cls, case: Case) -> str | None:
        return super().why_not(case) or why_not_summed(case, case.n)

    def make_inputs(self, factor: float = 1.0) -> Any:
        case, (n, k, groups) = self.case, (self.case.n, self.case.k, self.case.groups)
        x, (index, weights) = self._draw("x", case.m, k).mul_(factor), self._routing()
        w_up = self._draw("w", groups, up_width(case), k, size=self._gain() * k**-0.5)
        w_down = self._draw("w_down", groups, k, n, size=n**-0.5)
        if case.microbatches:
            w_up.mul_(factor), w_down.mul_(factor)
        if factor != 1:
            index = torch.where(index < 0, index, (index + 1) % groups).roll(1, 0)
        bias_up = self._draw("bias", groups, up_width(case), size=self._gain() / 2) if case.bias else None
        bias_down = self._draw("bias_down", groups, k, size=0.5) if case.bias else None
        parameters = w_up, w_down, bias_up, bias_down
        return LayerFwdInputs(x, index, weights * abs(factor), *parameters, case.activation or "", self.formats)

    def exact(self, decode: Decode) -> Tensors:
        inputs, y = self.make_inputs(), torch.zeros(self.case.m, self.case.k, device=self.device)
        for each in self._passes(inputs, with_margin(decode, self.formats.margin)):
            y.index_add_(0, each.tokens, each.out * each.weights)
        return {"y": y}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        """y is not odd in x, but it is in the router's weights."""
        signs = draw(self.case.m)
        return Signs([(inputs.top_k_weights, signs)], {"y": signs}, self.requantizes)

    def biases(self) -> Tensors:
        return {}

    def _passes(self, inputs: LayerFwdInputs, decode: Decode) -> Iterator[_Pass]:
        formats, index = self.formats, inputs.top_k_index
        for group, _ in self._busy():
            choices = (index.flatten() == group).nonzero()[:, 0]
            tokens = choices // index.shape[1]
            pre = decode(inputs.x[tokens], formats.x) @ decode(inputs.w_up[group], formats.w).T
            pre = self._stored(pre if inputs.bias_up is None else pre + inputs.bias_up[group]).float()
            a = ACTIVATIONS[inputs.activation](pre)
            out = decode(self._stored(a), formats.x) @ decode(inputs.w_down[group], formats.w).T
            out = out if inputs.bias_down is None else out + inputs.bias_down[group]
            yield _Pass(group, choices, tokens, inputs.top_k_weights.flatten()[choices, None], pre, a, out)

    def _stored(self, values: Tensor) -> Tensor:
        """What lies between two GEMMs is in 16 bits."""
        return values.to(self.out_dtype)

    def _gain(self) -> float:
        """The pre-activation's size. On the probe it reaches the clamps."""
        return 4.0 if self.source.data == PROBE else 1.0

    def _draw(self, name: str, *shape: int, size: float = 1.0) -> Tensor:
        """The probe's sizes are random, and five of them multiplied would leave fp16's range."""
        tensor = self.source.draw(name, *shape, size=size)
        for matrix in tensor.view(-1, *shape[-2:]) if self.source.data == PROBE else ():
            matrix.div_(matrix.float().square().mean().sqrt() / size)
        return tensor

    def _routing(self) -> tuple[Tensor, Tensor]:
        """Each expert's rows are dealt to the tokens in turn, so no token has it twice unless it has more than m."""
        m, top_k, generator = self.case.m, self.case.top_k or 1, torch.Generator().manual_seed(self.case.seed)
        with torch.device("cpu"):
            dealt = torch.arange(self.case.groups, dtype=torch.int32).repeat_interleave(torch.tensor(self.case.splits))
            index = F.pad(dealt, (0, m * top_k - len(dealt)), value=-1).view(top_k, m).T
            order = torch.rand(m, top_k, generator=generator).argsort(1)
            index = index[torch.randperm(m, generator=generator)].gather(1, order).contiguous()
            weights = torch.rand(m, top_k, generator=generator).mul_(2).softmax(1)
        return index.to(self.device), weights.to(self.device)


class LayerStep(LayerFwd):
    def make_inputs(self, factor: float = 1.0) -> LayerStepInputs:
        dy = self._draw("dy", self.case.m, self.case.k).mul_(factor)
        return LayerStepInputs(
            **vars(super().make_inputs(factor)), dy=dy, grad_dtype=self.grad_dtype, seed=self.dy_seed()
        )

    def exact(self, decode: Decode) -> Tensors:
        inputs, decode, formats = self.make_inputs(), with_margin(decode, self.formats.margin), self.formats
        like = {"y": inputs.x, "dx": inputs.x, "dweights": inputs.top_k_weights}
        like |= {"dw_up": inputs.w_up, "dw_down": inputs.w_down}
        if inputs.bias_up is not None and inputs.bias_down is not None:
            like |= {"db_up": inputs.bias_up[:, None], "db_down": inputs.bias_down[:, None]}
        found = {name: torch.zeros_like(tensor, dtype=torch.float32) for name, tensor in like.items()}
        terms = torch.zeros_like(inputs.top_k_weights)
        for group, choices, tokens, weights, pre, a, out in self._passes(inputs, decode):
            dy, seeds = inputs.dy[tokens], (self.dy_seed(group), self.dy_seed(self.case.groups + group))
            da = decode(dy, self.dy_format, seeds[0]) @ decode(inputs.w_down[group].T, formats.w).T
            da = self._stored(da).float()
            dpre = self._stored(torch.autograd.functional.vjp(ACTIVATIONS[inputs.activation], pre, da * weights)[1])
            dx = decode(dpre, self.dy_format, seeds[1]) @ decode(inputs.w_up[group].T, formats.w).T
            found["y"].index_add_(0, tokens, out * weights)
            found["dx"].index_add_(0, tokens, dx)
            found["dweights"].view(-1)[choices] = (da * a).sum(1)
            terms.view(-1)[choices] = (dy * out).norm(dim=1)
            found["dw_up"][group] = self._wgrad(dpre, inputs.x[tokens], decode, seeds[1])
            found["dw_down"][group] = self._wgrad(dy, self._stored(a * weights), decode, seeds[0])
            if inputs.bias_down is not None:
                found["dweights"].view(-1)[choices] += dy.float() @ inputs.bias_down[group].float()
                found["db_up"][group], found["db_down"][group] = dpre.float().sum(0), (dy * weights).sum(0)
        # A few dot products can all cancel, and keep their terms' errors. So they are judged beside the terms' size.
        found["dweights"] = torch.cat((found["dweights"], terms.amax(1, keepdim=True).expand_as(terms)), 1)
        return found

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        if not isinstance(returned, tuple | list) or len(returned) != len(expected):
            raise Wrong(f"it should return ({', '.join(expected)})")
        results, dtypes = {}, {"y": self.out_dtype, "dx": self.out_dtype, "dweights": torch.float32}
        for name, actual in zip(expected, returned, strict=True):
            if name.startswith("db") and isinstance(actual, Tensor) and actual.ndim == 2:
                actual = actual[:, None]
            if name == "dweights":
                if describe(actual) != (wanted := describe(inputs.top_k_weights)):
                    raise Wrong(f"dweights should be {wanted}, but is {describe(actual)}")
                actual = torch.cat((actual, expected[name].chunk(2, 1)[1]), 1)
            results[name] = Result(actual, dtypes.get(name, self.grad_dtype), additions=1 if name in dtypes else steps)
        return results

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        """A token's sign on both its weights and dy leaves the other gradients as they were, so dy has one more."""
        of_y, of_all = draw(self.case.m), draw(1)
        results = dict.fromkeys(("dx", "dw_up", "dw_down", "db_up", "db_down"), of_all)
        of_choices = (of_y * of_all).expand_as(inputs.top_k_weights)
        results |= {"y": of_y, "dweights": torch.cat((of_choices, torch.ones_like(of_choices)), 1)}
        return Signs([(inputs.top_k_weights, of_y), (inputs.dy, of_y * of_all)], results, self.requantizes)

    def _gain(self) -> float:
        """The gradient jumps at a clamp, where one rounding more would fail a right kernel. So none is reached."""
        return 1 / 16 if self.case.activation == "swiglu_clamped" else 1.0


WORKLOADS: Mapping[str, type[Workload]] = {"layer_fwd": LayerFwd, "layer_step": LayerStep}
