import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gemmexp
from gemmexp.results import store
from gemmexp.results.schema import SCHEMA
from gemmexp.results.store import find, publish, read_frame
from gemmexp.spec.errors import InputError

COLUMNS = """
schema_version run_id sweep_id timestamp experiment command case_id op variant model layer layer_count tokens m n k
groups tp ep routing splits microbatches bias out_dtype grad_dtype data seed recipe recipe_options provider
provider_version provider_options is_baseline emulated kernels status reason warnings extra timing timing_options timer
median_us mean_us std_us p20_us p80_us p90_us samples_us host_us prepare_s flops bytes tflops gb_per_s roofline_fraction
speedup speedup_low speedup_high kernel_max_abs kernel_rel_l2 kernel_worst_tile format_max_abs format_rel_l2 host device
device_uuid power_limit_w compute_capability driver_version cuda_version torch_version triton_version gemmexp_version
sm_mhz throttle joules
"""


@pytest.fixture
def output(tmp_path):
    (tmp_path / "results").mkdir()
    for run_id, sweep_id, timestamp in [("r1", None, 1), ("r2-0", "s2", 2), ("r2-1", "s2", 9), ("r3", None, 3)]:
        row = {"run_id": run_id, "sweep_id": sweep_id, "timestamp": timestamp}
        publish([row], tmp_path / f"results/{run_id}.parquet", tmp_path / "draft")
    return tmp_path


def _run_ids(*runs, **options):
    return gemmexp.load(*runs, **options)["run_id"].to_pylist()


def test_the_columns_are_the_promised_ones():
    assert SCHEMA.names == COLUMNS.split()


def test_a_run_is_an_id_a_sweep_the_latest_a_file_or_a_folder(output):
    assert _run_ids("r3", "r1", "r3", output_dir=output) == ["r3", "r1"]
    assert _run_ids("s2", output_dir=output) == _run_ids("last", output_dir=output) == ["r2-0", "r2-1"]
    assert _run_ids("latest", output_dir=output) == ["r2-0", "r2-1"]
    assert _run_ids(output / "results/r1.parquet") == ["r1"]
    assert (
        _run_ids(output) == _run_ids(output / "results") == _run_ids(output_dir=output) == ["r1", "r2-0", "r2-1", "r3"]
    )


@pytest.mark.parametrize(
    ("sweep_id", "year", "refused"), [(None, 2026, True), (None, 1969, False), ("s2", 2026, False)]
)
def test_an_earlier_run_does_not_pass_for_a_last_one_that_has_no_rows(output, sweep_id, year, refused):
    (output / "runs/r4").mkdir(parents=True)
    record = {"run_id": "r4", "sweep_id": sweep_id, "started": f"{year}-01-01T00:00:00Z"}
    (output / "runs/r4/run.json").write_text(json.dumps(record))
    if refused:
        with pytest.raises(InputError, match="the last command, r4, has no results yet"):
            find(["last"], output)
    else:
        assert _run_ids("last", output_dir=output) == ["r2-0", "r2-1"]


def test_a_file_with_fewer_columns_is_read_under_the_whole_schema(output):
    old = {"schema_version": [1], "run_id": ["r0"], "case_id": ["c"], "provider": ["p"], "status": ["ok"]}
    pq.write_table(pa.table(old), output / "results/r0.parquet")
    table = gemmexp.load(output)
    assert table.schema == SCHEMA
    assert table["provider"].to_pylist() == ["p", None, None, None, None]


def test_what_is_not_a_result_is_refused_by_name(output):
    (output / "torn.parquet").write_bytes(b"PAR1")
    pq.write_table(pa.table({"a": [1]}), output / "other.parquet")
    for run, message in [
        (output / "torn.parquet", "cannot read .*torn.parquet"),
        (output / "other.parquet", "does not hold gemmexp results"),
        (output / "absent", "absent does not exist"),
        ("r9", "unknown run 'r9'"),
    ]:
        with pytest.raises(InputError, match=message):
            gemmexp.load(run, output_dir=output)


def test_a_failed_write_leaves_the_earlier_file(output):
    def rows():
        yield from [{"run_id": "new"}] * 5000
        raise OSError("no space")

    with pytest.raises(OSError, match="no space"):
        publish(rows(), output / "results/r1.parquet", output / "draft")
    assert _run_ids(output / "results/r1.parquet") == ["r1"]
    assert not (output / "draft").exists()


def test_small_and_large_files_are_read_in_order_whatever_their_mix(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_BYTES_AT_ONCE", 100_000)
    for number, rows in enumerate([1] * 10 + [5000, 2, 5000, 3, 3]):
        made = ({"run_id": f"r{number}", "samples_us": [*random.sample(range(1 << 20), 10)]} for _ in range(rows))
        publish(made, tmp_path / f"r{number:02}.parquet", tmp_path / "draft")
    files, whole = find([tmp_path], tmp_path), gemmexp.load(tmp_path)
    columns = ["run_id", "reason", "samples_us"]
    assert read_frame(files, columns).to_dicts() == whole.select(columns).to_pylist()
