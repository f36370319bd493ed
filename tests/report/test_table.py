import pyarrow as pa
import pytest

from gemmexp.report.table import print_results
from gemmexp.report.text import figure, make_console
from gemmexp.results.schema import SCHEMA

CASE = {
    **{"run_id": "r1", "case_id": "c1", "device": "NVIDIA H100 80GB HBM3", "timing": "cold", "op": "grouped"},
    **{"variant": "layer_step", "recipe": "fp8_sub_channel", "layer": "expert_up", "m": 65536, "n": 2048, "k": 7168},
    **{"groups": 2, "splits": "[49152,16384]", "routing": "zipf", "ep": 128, "is_baseline": False},
}


def _ok(provider, us, **columns):
    figures = {"median_us": us, "samples_us": [us] * 10, "tflops": 1234.4, "speedup": 1.5}
    errors = {"kernel_rel_l2": 0.00166, "format_rel_l2": 0.0371}
    return CASE | {"provider": provider, "status": "ok"} | figures | errors | columns


def _failed(provider, status, reason, **columns):
    return CASE | {"provider": provider, "status": status, "reason": reason} | columns


@pytest.fixture
def show(monkeypatch, capsys):
    def show(*rows):
        monkeypatch.setenv("COLUMNS", "80")
        print_results(pa.Table.from_pylist(list(rows), SCHEMA), make_console())
        return capsys.readouterr().out

    return show


def test_a_case_fits_80_columns_with_every_figure_on_its_providers_line(show):
    text = show(
        _ok("gemmexp", 4676.2), _ok("reference", 12345678.0, emulated=True), _failed("torch", "unsupported", "no")
    )
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert max(map(len, text.splitlines())) <= 80
    assert "layer_step fp8_sub_channel expert_up m=65536 n=2048 k=7168" in lines
    assert "2 experts, ep=128, zipf, imbalance 1.50" in lines
    assert "gemmexp 4676 1234 1.50x 1.7e-03 3.7e-02 winner" in lines
    assert "reference 12345678 1234 1.50x 1.7e-03 3.7e-02 emulated" in lines
    assert "torch unsupported [1]" in lines


def test_a_tie_names_no_winner(show):
    text = show(_ok("a", 100.0), _ok("b", 100.1))
    assert (text.count(" tie"), text.count("winner")) == (2, 0)


def test_each_reason_is_given_once_below_the_table(show):
    text = show(
        *(_ok("a", 1.0, case_id=f"c{m}", m=m, warnings=f"noisy: {m}.5%") for m in (1, 2)),
        *(_failed("deepgemm", "unavailable", "pip install it", case_id=f"c{m}", m=m) for m in (1, 2)),
    )
    assert text.count("deepgemm") == 1
    assert "[1] a: warning (2 rows, such as): noisy: 1.5%" in text
    assert "[2] deepgemm: unavailable (2 rows): pip install it" in text


def test_a_users_text_stays_text(show):
    name = "[/red]:smile:"
    text = show(_failed(name, "error", f"{name}\x1b[2J", layer=name, device=name))
    assert text.count(name) == 5
    assert "\x1b" not in text


def test_devices_get_their_own_sections_and_repeats_name_their_run(show):
    text = show(_ok("a", 1.0), _ok("b", 2.0, device="NVIDIA H200"), _ok("b", 3.0, run_id="r2", speedup=0.5))
    assert text.count("TFLOP/s") == 2
    assert "run_id=r2" in text
    assert "unpaired" in text
    assert text.count("winner") == 1


def test_a_dense_case_has_no_experts(show):
    text = show(_ok("a", 1.0, op="gemm", variant="matmul", groups=None, routing=None, splits=None, ep=1, tokens=65536))
    assert "matmul fp8_sub_channel expert_up m=65536 n=2048 k=7168" in text.splitlines()


def test_a_quantizer_shows_its_bandwidth_its_largest_error_and_whether_the_orientations_agree(show):
    quantizer = dict.fromkeys(("m", "tflops", "groups", "routing", "splits", "ep"))
    quantizer |= {"op": "quantize", "variant": "dual", "gb_per_s": 2512.3, "format_max_abs": 0.125}
    text = show(
        _ok("a", 5.0, **quantizer, extra='{"orientations_agree":true}'),
        _ok("b", 9.0, **quantizer, extra='{"orientations_agree":false}', emulated=True),
        _ok("c", 7.0, case_id="c2"),
    )
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "provider time (us) GB/s speedup max error orientations" in lines
    assert "a 5.00 2512 1.50x 1.2e-01 agree winner" in lines
    assert "b 9.00 2512 1.50x 1.2e-01 differ emulated" in lines
    assert "c 7.00 1234 1.50x 1.7e-03 3.7e-02" in lines


def test_a_profiled_row_says_so_and_does_not_win(show):
    text = show(_ok("a", 1.0, extra='{"profiled":true}'), _ok("b", 2.0), _ok("c", 3.0))
    ends = {line.split()[0]: line.split()[-1] for line in text.splitlines() if line.startswith("  ")}
    assert (ends["a"], ends["b"]) == ("profiled", "winner")


def test_what_a_sweep_varies_is_shown(show):
    text = show(
        _ok("a", 1.0, provider_options='{"tile":64,"warps":4}', seed=0),
        _ok("a", 1.0, provider_options='{"tile":128,"warps":4}', seed=1, run_id="r2", case_id="c2"),
    )
    assert all(part in text for part in ("a tile=64", "a tile=128", "seed=0", "seed=1"))
    assert "warps" not in text


@pytest.mark.parametrize(("value", "text"), [(0.01234, "0.0123"), (7.8, "7.80"), (672.44, "672.4"), (2000, "2000")])
def test_figures_keep_three_digits(value, text):
    assert figure(value) == text
