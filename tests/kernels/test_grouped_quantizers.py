import pytest
import torch
import torch.nn.functional as F

from gemmexp_kernels import DelayedScaling, Quantized, quantize, quantize_dual, quantize_grouped, split_columnwise
from gemmexp_kernels.formats import NAMED

TENSOR, NVFP4 = NAMED["e4m3/tensor/fp32"], NAMED["e2m1/1x16/e4m3"]
WAYS = {
    "block": (NAMED["e4m3/1x128/fp32"], {}),
    "tensor": (NAMED["e5m2/tensor/fp32"], {}),
    "row": (NAMED["e4m3/row/pow2"], {}),
    "mx": (NAMED["e4m3/1x32/e8m0"], {}),
    "nvfp4": (NVFP4, {}),
    "rotated": (NVFP4, {"hadamard": True}),
    "stochastic": (NVFP4, {"hadamard": True, "seed": 7}),
}


def alone(rows):
    """Some grouped rows, with their group's scale once."""
    scales = rows.scales[:1] if rows.format.block == "tensor" else rows.scales
    whole = rows.tensor_scale
    assert rows.format.block != "tensor" or (rows.scales == scales).all()
    assert whole is None or (whole == whole[0]).all()
    return Quantized(rows.codes, scales, rows.format, None if whole is None else whole[0])


@pytest.mark.parametrize(
    ("splits", "columns"), [([162, 0, 129, 1, 0], 144), ([0, 128, 256], 70), ([0] * 33 + [3, 2], 16)]
)
@pytest.mark.parametrize("way", WAYS)
def test_each_group_is_quantized_by_itself(target, assert_same, way, splits, columns):
    (format, options), x = WAYS[way], target.draw("x", sum(splits), columns)
    counts, first = torch.tensor(splits, device=x.device), 0
    rowwise, columnwise = quantize_grouped(x, format, counts, **options, backend=target.backend)
    for group, (part, rows) in enumerate(zip(split_columnwise(columnwise, splits), x.cpu().split(splits), strict=True)):
        own = options | ({"seed": options["seed"] + group} if "seed" in options else {})
        padded = F.pad(rows, (0, 0, 0, -len(rows) % 16)) if format == NVFP4 else rows
        assert part.shape == padded.T.shape
        if len(rows):
            assert_same(part, quantize_dual(padded, format, **own)[1])
            assert_same(alone(rowwise[first : first + len(rows)]), quantize(rows, format, seed=own.get("seed")))
        first += len(rows)
    only, none = quantize_grouped(x, format, splits, columnwise=False, **options, backend=target.backend)
    assert none is None and torch.equal(only.dequantize(), rowwise.dequantize())


@pytest.mark.parametrize("way", ["block", "tensor", "row", "mx", "nvfp4"])
def test_a_groups_last_block_is_padded_with_zeros(target, way):
    x = target.draw("x", 37, 144)
    _, columnwise = quantize_grouped(x, WAYS[way][0], [5, 32], backend=target.backend)
    assert not columnwise.dequantize()[0, :, 5:].any() and not columnwise.dequantize()[1, :, 32:].any()


@pytest.mark.parametrize("way", ["tensor", "mx", "rotated"])
def test_strided_rows(target, way):
    (format, options), x = WAYS[way], target.draw("x", 96, 141)[:, 1:].T
    got = quantize_grouped(x, format, [128, 12], **options, backend=target.backend)
    for actual, expected in zip(got, quantize_grouped(x.cpu().contiguous(), format, [128, 12], **options), strict=True):
        assert torch.equal(actual.dequantize()[:2].cpu(), expected.dequantize()[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["e4m3/tensor/fp32", "e4m3/128x128/fp32"])
def test_orientations_that_share_a_scale_have_the_same_codes(target, assert_same, name, dtype):
    x, format = target.draw("x", 144, 256, dtype=dtype), NAMED[name]
    expected = quantize(x.cpu().T, format)
    assert_same(quantize_dual(x, format, backend=target.backend)[1], expected)
    if format == TENSOR:
        assert_same(split_columnwise(quantize_grouped(x, format, [144], backend=target.backend)[1], [144])[0], expected)


@pytest.mark.parametrize("batched", [False, True])
def test_each_group_has_its_own_delayed_scale(target, assert_same, batched):
    options = {"amax_history": 2, "margin": 1}
    together = DelayedScaling(TENSOR, **options, groups=3, backend=target.backend, device=target.device)
    apart = [DelayedScaling(TENSOR, **options) for _ in range(3)]
    for step, size in enumerate([8.0, 1.0, 0.25, 2.0]):
        splits = [48] * 3 if batched else [140, 0 if step == 1 else 3, 1]
        x = target.draw("x", sum(splits), 80, seed=step) * size
        rowwise, second = together(x.view(3, 48, 80), True) if batched else together(x, True, splits)
        parts = [second[group] for group in range(3)] if batched else split_columnwise(second, splits)
        expected = [each(rows, True) for each, rows in zip(apart, x.cpu().split(splits), strict=True)]
        assert torch.equal(rowwise.dequantize().view(-1, 80).cpu(), torch.cat([q.dequantize() for q, _ in expected]))
        for part, (_, transposed) in zip(parts, expected, strict=True):
            assert_same(part, transposed)
        for name, state in together.state_dict().items():
            assert torch.equal(state.cpu().flatten(), torch.cat([each.state_dict()[name] for each in apart])), name


@pytest.mark.parametrize("groups", [None, 2])
def test_a_delayed_scale_stays_after_eval(target, groups):
    scaling = DelayedScaling(TENSOR, groups=groups, backend=target.backend, device=target.device)
    x, splits = torch.full((4, 16), 2.0, device=target.device), groups and [1, 3]
    scaling(x, splits=splits)
    scaling.eval()
    assert (scaling(x * 4, splits=splits).dequantize() == 2).all() and (scaling.multiplier == 224).all()


def test_bad_input_names_its_cause():
    x, scaling = torch.ones(4, 16), DelayedScaling(TENSOR, groups=2)
    for call, message in [
        (lambda: quantize_grouped(x, NAMED["e2m1/16x16/e4m3"], [4]), "cannot share their scales"),
        (lambda: quantize_grouped(x, NAMED["int8/row/fp32"], [4]), "no columnwise copy"),
        (lambda: quantize_grouped(x, TENSOR, [4], seed=1), "for NVFP4"),
        (lambda: scaling(x, splits=[4]), "groups=2, but was given 1"),
        (lambda: scaling(x, splits=[2, 4]), "counts, not offsets"),
        (lambda: quantize_grouped(x, NAMED["bf16"], [1, 2]), "must sum to the 4 rows"),
        (lambda: quantize_grouped(x, WAYS["mx"][0], [-1, 5], columnwise=False), "negative"),
        (lambda: scaling(x), "3 dimensions"),
        (lambda: DelayedScaling(TENSOR)(x, splits=[4]), "groups=None"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
