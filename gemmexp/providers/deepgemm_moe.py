"""DeepGEMM's MoE layer in one kernel, `fp8_mega_moe`, on a single rank."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.providers.peer_moe import with_weights
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized


def mega_moe(library: Any, case: Case, inputs: LayerFwdInputs) -> Callable[[bool], torch.Tensor]:
    buffer, staged = _buffer(library, case, inputs.x.device)

    def lay_out(up: Quantized, down: Quantized) -> Any:
        return library.transform_weights_for_mega_moe_sm90((up.codes, up.scales), (down.codes, down.scales))

    def layer(weights: Any) -> torch.Tensor:
        library.mega_moe_pre_dispatch_sm90(inputs.x, inputs.top_k_index, inputs.top_k_weights, *staged, case.m)
        library.fp8_mega_moe(y := torch.empty_like(inputs.x), *weights, buffer)
        return y

    return with_weights(inputs, lay_out, layer)


def _buffer(library: Any, case: Case, device: torch.device) -> tuple[Any, list[torch.Tensor]]:
    """Its own class wants a process group and symmetric memory. With no other rank, plain memory serves.

    Also returns the parts that hold x's codes, their scales, and the router's indices and weights.
    """
    tokens = case.m + -case.m % library._C.get_token_alignment_for_mega_moe()
    sizes = case.groups, tokens, case.top_k, case.k, case.n
    nbytes, parts_of = library._C.get_symm_buffer_size_for_sm90_mega_moe(1, *sizes, True, "swiglu")
    memory = torch.zeros(nbytes, dtype=torch.int8, device=device)
    codes, *others = list(parts_of(memory))[:4]
    buffer = SimpleNamespace(
        buffer=memory,
        handle=SimpleNamespace(buffer_ptrs=[memory.data_ptr()]),
        group=SimpleNamespace(rank=lambda: 0),
        num_max_tokens_per_rank=tokens,
        num_experts=case.groups,
        num_topk=case.top_k,
    )
    as_tensor = library._from_dlpack_if_needed
    return buffer, [as_tensor(codes, torch.float8_e4m3fn), *map(as_tensor, others)]
