"""The MoE layer for a peer that has grouped GEMMs but no layer. Nothing here reads a count on the host.

The sort, the gather, the activation and the weighted sum are our own Triton kernels, so the peer pays no more for them
than we do. Importing this module imports Triton.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.providers import moe_layouts
from gemmexp_kernels import Quantized, quantize
from gemmexp_kernels.moe.activation import ACTIVATIONS
from gemmexp_kernels.moe.portable import activate, combine, gather, route
from gemmexp_kernels.moe.routing import Routing
from gemmexp_kernels.quantized import allocate

Layout = Callable[[Routing], tuple[Routing, Tensor]]
"""`moe_layouts.packed` or `moe_layouts.aligned`."""
Gemm = Callable[[Quantized, Tensor], Tensor]
"""From the sorted rows, and the tensor that tells where each expert's lie, to the result's rows."""


@dataclass(frozen=True)
class IndexedGemm:
    """A GEMM that gathers its own rows, and writes the result for each choice to that choice's row."""

    tile_rows: int
    multiply: Callable[[Quantized, moe_layouts.Tiles], Tensor]


def sorted_layer(inputs: LayerFwdInputs, layout: Layout, up: Gemm, down: Gemm) -> Tensor:
    """The tokens are copied into the order of their experts."""
    routing, bounds = layout(route(inputs.top_k_index, len(inputs.w_up)))
    rows = _operand(inputs, len(routing.tokens), inputs.x.shape[1], lambda to: gather(inputs.x, routing, to))
    return combine(down(_activated(inputs, up(rows, bounds), routing), bounds), routing, inputs.top_k_weights)


def indexed_layer(inputs: LayerFwdInputs, up: IndexedGemm, down: IndexedGemm) -> Callable[[], Tensor]:
    # Rows stay in the order of the choices, where other ranks' lie among the rest. So the activation skips none.
    every_row = torch.zeros_like(inputs.top_k_index).flatten()

    def layer() -> Tensor:
        routing = route(inputs.top_k_index, len(inputs.w_up))
        tiles = {rows: moe_layouts.indexed(routing, rows) for rows in {up.tile_rows, down.tile_rows}}
        pre = up.multiply(quantize(inputs.x, inputs.recipe.x), tiles[up.tile_rows])
        a = _activated(inputs, pre, routing._replace(tokens=every_row))
        return combine(down.multiply(a, tiles[down.tile_rows]), routing, inputs.top_k_weights)

    return layer


def _activated(inputs: LayerFwdInputs, pre: Tensor, routing: Routing) -> Quantized:
    activation = ACTIVATIONS[inputs.activation]
    return _operand(inputs, len(pre), inputs.w_down.shape[2], lambda to: activate(pre, routing, activation, to))


def _operand(inputs: LayerFwdInputs, rows: int, columns: int, fill: Callable[[Tensor | Quantized], None]) -> Quantized:
    """Our kernels quantize in blocks of 128 as they write. Any other format takes a launch of its own."""
    format = inputs.recipe.x
    if format.scheme == "block":
        fill(blocks := allocate((rows, columns), format, inputs.x.device))
        return blocks
    fill(values := inputs.x.new_empty(rows, columns))
    return quantize(values, format)
