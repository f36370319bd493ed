"""One launch fills each peer's layout with what quantizing expert by expert gives."""

import pytest
import torch

from gemmexp.providers import bias_kernel, deepgemm, pytorch
from gemmexp.providers.staging import BlockQuantizer
from gemmexp_kernels import quantize, quantize_dual
from gemmexp_kernels.formats import NAMED

LAYOUTS = {"contiguous": deepgemm._Contiguous, "masked": deepgemm._Masked, "cublas": pytorch._BlockScaled}
SPLITS, COLUMNS = (0, 131, 0, 2), 144


def assert_same(parts, wanted):
    for part, exact in zip(parts, wanted, strict=True):
        assert torch.equal(part.dequantize(), exact.dequantize())


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_expert_gets_its_own_codes_and_scales(layout, device):
    format, products = NAMED["e4m3/1x128/fp32"], layout(SPLITS, device)
    # Whole numbers of a few bits need no rounding, which Triton's interpreter does in its own way.
    x = torch.randint(-7, 8, (sum(SPLITS), COLUMNS), generator=torch.Generator().manual_seed(0))
    x[:, ::16], x[[0, 128, 131, 132]] = 7, 7
    x = (x * 2.0 ** (torch.arange(COLUMNS) // 128 + (torch.arange(len(x)) > 127)[:, None])).to(device, torch.bfloat16)
    rows, columns = products.stage_rows(COLUMNS, format), products.stage_columns(COLUMNS, format)
    BlockQuantizer(x, rows, columns, "triton")()
    wanted, wanted_t = zip(*(quantize_dual(each, format, backend="reference") for each in x.split(SPLITS)), strict=True)
    assert_same(rows.parts, wanted)
    if columns:
        assert_same(columns.parts, wanted_t)
    rows.copy_rows(quantize(x * 2, format, backend="reference"))
    assert_same(rows.parts, [quantize(each, format, backend="reference") for each in (x * 2).split(SPLITS)])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_one_launch_adds_each_experts_bias(layout, device):
    products = layout(SPLITS, device)
    bias = torch.arange(len(SPLITS) * 272, device=device).remainder(101).view(len(SPLITS), -1).half()
    y = torch.ones(products.real[-1].stop + 1, 272, dtype=bias.dtype, device=device)
    wanted = y.clone()
    for own, rows in zip(bias, products.real, strict=True):
        wanted[rows] += own
    bias_kernel.launch(y, bias, bias_kernel.tiles_of(products.real, device))
    assert torch.equal(y, wanted)
