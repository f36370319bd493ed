import pytest
import torch
from safetensors.torch import save_file

from gemmexp.measure.token_errors import token_errors
from gemmexp.models.tensor_file import data_name
from gemmexp_kernels import Format, quantize


def test_the_quantiles_are_of_rows_whatever_their_size_and_padding_is_left_out():
    ideal = torch.ones(300, 4) * torch.logspace(-30, 30, 300)[:, None]
    ideal[200:] = 0
    actual = ideal * (1 + torch.arange(1, 301)[:, None] / 1000)
    errors = token_errors({"y": actual.view(3, 100, 4)}, {"y": ideal.view(3, 100, 4)})
    assert errors == pytest.approx({"format_token_median": 0.1, "format_token_p99": 0.198}, rel=1e-4)
    assert set(token_errors({"y": ideal[200:]}, {"y": ideal[200:]}).values()) == {0}


def test_one_huge_token_decides_the_l2_error_but_not_the_median(measure, tmp_path):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(48, 256, generator=generator).bfloat16(), torch.eye(128, 256).bfloat16()
    x[0] = 1024
    save_file({"x": x, "w": w}, tmp_path / "a")
    outcomes = measure("reference", recipe="s8s8", data=data_name(tmp_path / "a"), baseline=True)
    decoded, y = quantize(x, Format("int8", "row")).dequantize()[:, :128], x[:, :128].float()
    errors, ours = (decoded - y).norm(dim=1) / y.norm(dim=1), outcomes["reference"]
    wanted = {"format_token_median": float(errors.median()), "format_token_p99": float(errors.max())}
    assert {name: ours.extra[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert ours.accuracy.format_rel_l2 < wanted["format_token_median"] / 50
    assert outcomes["baseline"].extra["format_token_p99"] == 0
    assert "data_fit" not in ours.extra


@pytest.mark.parametrize(
    ("fields", "fit"),
    [
        ({"m": 16}, "x [48, 256] was cropped to [16, 256]"),
        ({"m": 64, "k": 128}, "x [48, 256] was tiled and cropped to [64, 128]; w [128, 256] was cropped to [128, 128]"),
        ({"op": "grouped", "variant": "fwd", "splits": (40, 8)}, "w [128, 256] was tiled to [2, 128, 256]"),
    ],
)
def test_rows_say_how_real_data_was_made_to_fit(measure, tmp_path, fields, fit):
    save_file({"x": torch.ones(48, 256), "w": torch.ones(128, 256)}, tmp_path / "a")
    outcome = measure("reference", data=data_name(tmp_path / "a"), **fields)["reference"]
    assert outcome.extra["data_fit"] == fit
    assert any(warning.endswith(fit) for warning in outcome.warnings)
