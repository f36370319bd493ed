import random

import pytest
import torch

from gemmexp.measure.distance import distance
from gemmexp.ops.data import PROBE, Source
from gemmexp_kernels import backends, grouped_gemm, quantize
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.hopper.tile_choice import Card, Problem, predicted_us

on_hopper = pytest.importorskip("gemmexp_kernels.products.on_hopper")
ROWS, SQUARES, INT8, BF16 = (NAMED[name] for name in ("e4m3/1x128/fp32", "e4m3/128x128/fp32", "int8/row/fp32", "bf16"))


def chosen(*sizes):
    configs = on_hopper.candidates(on_hopper.Kind(ROWS, SQUARES))
    return min(configs, key=lambda config: predicted_us(config, Problem(*sizes), Card(132, 3.2e6))).tiling


def test_few_tokens_swap_the_operands_and_few_tiles_split_the_sum():
    assert chosen(8, 576, 7168).swapped and chosen(8, 576, 7168).split > 1
    assert chosen(8, 24576, 7168).split == 1
    assert chosen(128, 4096, 7168, 32).swapped
    large = chosen(65536, 2048, 7168, 8)
    assert not large.swapped and large.tile_m * large.tile_n >= 128 * 192


@pytest.mark.gpu
@pytest.mark.parametrize(
    "formats", [(ROWS, SQUARES), (INT8, NAMED["int4/row/fp32"]), (BF16, BF16)], ids=lambda f: f[1].element
)
def test_every_tiling_is_right_on_ragged_groups(monkeypatch, formats):
    device = torch.device("cuda", 0)
    if backends.capability(device) != (9, 0):
        pytest.skip("needs compute capability 9.0")
    pick, draw = random.Random(0), Source(PROBE, 0, torch.bfloat16, device).draw
    kind = on_hopper.Kind(*formats, bias=torch.bfloat16, factors=formats[0] == INT8)
    for config in on_hopper.candidates(kind):
        splits, n, k = (
            [pick.choice([0, 1, 17, 130, 700]) for _ in range(4)] + [77],
            pick.choice([584, 2120]),
            pick.choice([96, 1376]),
        )
        x, w = quantize(draw("x", sum(splits), k), formats[0]), quantize(draw("w", 5, n, k), formats[1])
        bias = draw("bias", 5, n) * 30
        with monkeypatch.context() as patch:
            patch.setattr(on_hopper, "candidates", lambda _, config=config: [config])
            patch.setattr(on_hopper, "_plan", on_hopper._plan.__wrapped__)
            y = grouped_gemm(x, w, splits, bias=bias, backend="hopper")
        errors = distance(y, grouped_gemm(x, w, splits, bias=bias, out_dtype=torch.float32, backend="reference"))
        assert errors.rel_l2 < 4e-3 and errors.worst_tile < 1e-2, config.name
