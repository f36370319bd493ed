"""DeepGEMM's MoE layer on a single rank: in one kernel, `fp8_mega_moe`, or as two grouped GEMMs with our glue."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.providers.peer_moe import with_weights
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized

_MEGA_WIDTH = 4096
"""The widest expert that the one-kernel layer takes."""
_TILE_ROWS = (128, 64)
_MOST_MEAN_ROWS = 256
"""Of an expert. Beyond this the shorter tile saves too little padding to make up for its slower main loop."""


def operand(matrix: Quantized) -> Any:
    return matrix.codes if matrix.scales is None else (matrix.codes, matrix.scales)


def contiguous_gemm(library: Any, w: Quantized) -> Any:
    return library.m_grouped_bf16_gemm_nt_contiguous if w.scales is None else library.m_grouped_fp8_gemm_nt_contiguous


def moe_layers(library: Any, case: Case, inputs: LayerFwdInputs) -> dict[str, Callable[[bool], torch.Tensor]]:
    ways = {"mega_moe": _mega_moe(library, case, inputs)} if case.recipe.w.bits == 8 and case.n <= _MEGA_WIDTH else {}
    mean_rows = max(-(-sum(case.splits) // case.groups), 1)
    for tile_rows in _TILE_ROWS[: 1 + (mean_rows <= _MOST_MEAN_ROWS)]:
        ways[f"grouped_{tile_rows}"] = _grouped(library, inputs, tile_rows, mean_rows)
    return ways


def _grouped(library: Any, inputs: LayerFwdInputs, tile_rows: int, mean_rows: int) -> Callable[[bool], torch.Tensor]:
    """The contiguous layout's prefix-sum form. The plain form would load weights for the unused rows too."""
    from gemmexp.providers.moe_glue import sorted_layer
    from gemmexp.providers.moe_layouts import aligned

    layout = functools.partial(aligned, tile_rows=tile_rows)
    options = {"compiled_dims": "nk", "use_psum_layout": True, "expected_m_for_psum_layout": mean_rows}

    def multiply(w: Quantized, x: Quantized, ends: torch.Tensor) -> torch.Tensor:
        y = inputs.x.new_empty(x.shape[0], w.shape[1])
        contiguous_gemm(library, w)(operand(x), operand(w), y, ends, **options)
        return y

    def layer(weights: tuple[Quantized, Quantized]) -> torch.Tensor:
        # The alignment is global, and is also the tile's height.
        before = library._C.get_mk_alignment_for_contiguous_layout()
        library._C.set_mk_alignment_for_contiguous_layout(tile_rows)
        try:
            return sorted_layer(inputs, layout, *(functools.partial(multiply, w) for w in weights))
        finally:
            library._C.set_mk_alignment_for_contiguous_layout(before)

    return with_weights(inputs, lambda up, down: (up, down), layer)


def _mega_moe(library: Any, case: Case, inputs: LayerFwdInputs) -> Callable[[bool], torch.Tensor]:
    buffer, staged = _buffer(library, case, inputs.x.device)

    def lay_out(up: Quantized, down: Quantized) -> Any:
        return library.transform_weights_for_mega_moe_sm90(operand(up), operand(down))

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
