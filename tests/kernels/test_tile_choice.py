import random
from functools import partial

import pytest
import torch

from gemmexp.measure.distance import distance
from gemmexp.ops.data import PROBE, Source
from gemmexp_kernels import backends, gemm, grouped_gemm, quantize
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.hopper.config import BAND, Tiling
from gemmexp_kernels.hopper.tile_choice import Card, Problem, predicted_us
from gemmexp_kernels.products import dispatch, repeats

on_hopper = pytest.importorskip("gemmexp_kernels.products.on_hopper")
ROWS, SQUARES, INT8, BF16 = (NAMED[name] for name in ("e4m3/1x128/fp32", "e4m3/128x128/fp32", "int8/row/fp32", "bf16"))
INT4 = NAMED["int4/row/fp32"]


def ids(formats):
    return "-".join(format.element for format in formats)


def chosen(*sizes):
    configs = on_hopper.candidates(on_hopper.Kind(ROWS, SQUARES))
    return min(configs, key=lambda config: predicted_us(config, Problem(*sizes), Card(132, 3.2e6))).tiling


def test_few_tokens_swap_the_operands_and_few_tiles_split_the_sum():
    assert chosen(8, 576, 7168).swapped and chosen(8, 576, 7168).split > 1
    assert chosen(8, 24576, 7168).split == 1
    assert chosen(128, 4096, 7168, 32).swapped
    assert chosen(4096, 4096, 7168, 32).spans[0] > 128 and not chosen(640, 4096, 1408).swapped
    large = chosen(65536, 2048, 7168, 8)
    assert not large.swapped and large.tile_m * large.tile_n >= 128 * 192


@pytest.mark.parametrize("m", [1, 16, 17, 40, 100, 113, 128, 129, 5000])
def test_the_head_start_divides_exactly_and_stays_in_the_first_band(m):
    config = on_hopper.Kind(ROWS, SQUARES).config(Tiling(64, 16, True))
    height = min(BAND, -(-m // 16))
    for n in (64, 577, 2**20):
        clusters, per_band_row = on_hopper.head_start(config, Problem(m, n, 512))
        assert min(8000, height * -(-n // 64)) <= clusters <= height * -(-n // 64)
        assert all(index * per_band_row >> 16 == index // height for index in range(clusters))
    assert on_hopper.head_start(config, Problem(m, 64, 384)).clusters == 0


@pytest.mark.gpu
@pytest.mark.parametrize("quarter", range(4))
@pytest.mark.parametrize("formats", [(ROWS, SQUARES), (INT8, INT4), (INT4, INT4), (BF16, BF16)], ids=ids)
def test_every_tiling_is_right_on_ragged_groups_and_partial_tiles(monkeypatch, formats, quarter):
    device = torch.device("cuda", 0)
    if backends.capability(device) != (9, 0):
        pytest.skip("needs compute capability 9.0")
    pick, draw = random.Random(quarter), Source(PROBE, 0, torch.bfloat16, device).draw
    possible = [config.tiling for config in on_hopper.candidates(on_hopper.Kind(*formats))]
    monkeypatch.setattr(on_hopper, "_plan", on_hopper._plan.__wrapped__)
    monkeypatch.setattr(repeats, "repeat", lambda *_: None)
    monkeypatch.setattr(dispatch, "_FEW_ROWS", 2**31)
    for tiling in possible[quarter::4]:
        monkeypatch.setattr(on_hopper, "candidates", lambda kind, only=tiling: [kind.config(only)])
        splits = [pick.choice([0, 1, 17, 130, 700]) for _ in range(4)] + [77]
        n, k = pick.choice([584, 2120]), pick.choice([96, 1376])
        x, w = quantize(draw("x", sum(splits), k), formats[0]), quantize(draw("w", 5, n, k), formats[1])
        bias = draw("bias", 5, n) * 30
        calls = [partial(grouped_gemm, x, w, splits, bias=bias)]
        # Long enough for every tiling to take a head start.
        for each in (w[0], quantize(draw("w", n, 4352), formats[1])):
            for m in (3, 128, 200, 777):
                calls.append(partial(gemm, quantize(draw("x", m, each.shape[1]), formats[0]), each, bias=bias[0]))
        for call in calls:
            errors = distance(call(backend="hopper"), call(out_dtype=torch.float32, backend="reference"))
            assert errors.rel_l2 < 4e-3 and errors.worst_tile < 1e-2, (tiling, call.args[0].shape)


def test_sparse_strips_pair_block_rows_where_two_spans_would_overhang_and_are_narrow_for_short_sums():
    sparse = pytest.importorskip("gemmexp_kernels.sparse.on_hopper")
    odd, even, short = (
        sparse.fastest(sparse._strips(32768, width), steps, 132) for width, steps in ((768, 48), (1024, 48), (1024, 2))
    )
    assert (odd.width, odd.block_rows) == (256, 2) and even.ctas == 2 and short.width == 128
