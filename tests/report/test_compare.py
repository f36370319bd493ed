"""`gemmexp compare`, on runs whose drift and regressions are known."""

import numpy as np
import pytest

CPU = {"device": "Xeon", "compute_capability": None}


def _compare(results, *flags):
    status, out, err = results.command("compare", "a", "b", *flags)
    assert err == ""
    return status, out


@pytest.mark.parametrize(
    ("after", "columns", "verdict"),
    [
        ({"x": 105, "baseline": 200}, {}, "slower"),
        ({"x": 95, "baseline": 200}, {}, "faster"),
        ({"x": 109, "baseline": 217}, {}, "same"),
        ({"x": 97, "baseline": 184}, {}, "slower"),  # A cooler GPU must not hide it.
        ({"x": 130, "baseline": 260}, {}, "unsure"),  # Throttled, since nothing was changed.
        ({"x": 130, "baseline": 260}, {"torch_version": "2.12.0"}, "slower"),
        ({"x": 100, "baseline": 150}, {"torch_version": "2.12.0"}, "same"),
        ({"x": 100, "baseline": 188}, {"kernels": ["a_better_baseline"]}, "same"),
        ({"x": 100, "baseline": 184}, {"torch_version": "2.12.0"}, "unsure"),
        ({"x": 107, "baseline": 200}, {"torch_version": "2.12.0"}, "slower"),
        ({"x": 108}, {}, "same"),
        ({"x": 125}, {}, "slower"),
    ],
)
def test_on_a_gpu_drift_is_told_from_change(results, after, columns, verdict):
    results.run("a", results.case({"x": 100, "baseline": 200}, noise=0.003))
    results.run("b", results.case(after, noise=0.003), **columns)
    status, out = _compare(results, "--fail-above", "3")
    assert f"1 {verdict}" in out
    assert status == (verdict == "slower")


@pytest.mark.parametrize(("us", "baseline_us", "status"), [(115, 200, 0), (200, 400, 0), (100, 100, 0), (200, 200, 1)])
def test_on_a_cpu_only_a_large_change_that_the_baseline_does_not_share_fails(results, us, baseline_us, status):
    results.run("a", results.case({"x": 100, "baseline": 200}, noise=0.05), **CPU)
    results.run("b", results.case({"x": us, "baseline": baseline_us}, noise=0.05), **CPU)
    assert _compare(results, "--fail-above", "5")[0] == status


def test_two_runs_of_the_same_code_pass_at_any_threshold(results):
    random = np.random.default_rng(0)
    for run_id in "ab":
        drifts, wobbles = random.uniform(1, 1.1, 300), random.uniform(1, 1.02, 300)
        times = [
            {"x": 100 * drift * wobble, "baseline": 200 * drift} for drift, wobble in zip(drifts, wobbles, strict=True)
        ]
        results.run(run_id, *(results.case(each, noise=0.02, m=m) for m, each in enumerate(times, 1)))
    status, out = _compare(results, "--fail-above", "0")
    assert (status, "0 slower, 0 faster" in out) == (0, True)


def test_noisy_samples_leave_it_unsure(results):
    results.run("a", results.case({"x": 100, "baseline": 100}, noise=0.001))
    slow, baseline = results.case({"x": 106, "baseline": 100}, noise=0.001)
    results.run("b", [slow | {"samples_us": [80, 106, 106, 130] * 5}, baseline])
    assert "1 unsure" in _compare(results)[1]
    assert "0 lost or wrong. The change in 1 row is unsure." in _compare(results, "--fail-above", "5")[1]


def test_a_run_never_vouches_for_itself(results):
    results.run("a", results.case({"x": 1, "y": 1}))
    results.run("b", results.case({"x": 1, "y": "unavailable"}))
    for sides in (("a", results.folder), (results.folder, "b")):
        status, out, _ = results.command("compare", *sides, "--fail-above", "5")
        assert (status, "| y | ok | unavailable |" in out) == (1, True)


def test_only_a_regression_above_the_threshold_fails(results):
    results.run("a", results.case({"x": 100, "baseline": 100}))
    results.run("b", results.case({"x": 108, "baseline": 100}))
    assert [_compare(results, *flags)[0] for flags in ([], ["--fail-above", "10"], ["--fail-above", "5%"])] == [0, 0, 1]
    assert "| layer fp8 qkv m=16 n=1024 k=512 | x | 100.0 | 108.0 | +8.0% | 2.0% |" in _compare(results)[1]


@pytest.mark.parametrize("fate", ["absent", "wrong", "unavailable", "crashed"])
def test_a_lost_row_is_listed_and_fails(results, fate):
    results.run("a", results.case({"x": 1, "y": 1, "z": "unsupported"}))
    results.run("b", results.case({"x": 1, "z": 1} | ({} if fate == "absent" else {"y": fate})))
    status, out = _compare(results, "--fail-above", "50")
    assert (status, f"| y | ok | {fate} |" in out, "1 lost or wrong, 1 new" in out) == (1, True, True)
    assert _compare(results)[0] == 0


def test_changes_in_the_environment_are_listed_as_text(results):
    results.run("a", results.case({"x": 1}), provider_version="1.0", provider_options='{"tile":64}')
    results.run(
        "b", results.case({"x": 1}), provider_version="<b>|", provider_options='{"tile":32}', torch_version="2.12"
    )
    out = _compare(results)[1]
    changes = ["| torch_version | 2.11.0 | 2.12 |", r"| x (version) | 1.0 | `<b>\|` |", "| provider.x.tile | 64 | 32 |"]
    assert all(line in out for line in [*changes, "1 same"])


def test_a_file_of_data_may_have_moved(results):
    case = results.case({"gemmexp": 10, "baseline": 20})
    results.run("a", case, data="/old/x.safetensors#1f")
    results.run("b", case, data="/new/y.safetensors#1f")
    assert _compare(results, "--fail-above", 5)[0] == 0
    assert results.section("best", "data") == [("/new/y.safetensors#1f",)]


def test_swept_options_are_joined_like_with_like(results):
    for run_id, times in (("a", (100, 200)), ("b", (100, 300))):
        options = zip(('{"tile":64}', '{"tile":128}'), times, strict=True)
        results.run(run_id, *(results.case({"x": us}, provider_options=text) for text, us in options))
    out = _compare(results)[1]
    assert "1 slower, 0 faster, 1 same" in out
    assert "| x tile=128 | 200.0 | 300.0 |" in out


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"device": "NVIDIA H200"}, "GPUs: device is NVIDIA H100 in A and NVIDIA H200 in B"),
        ({"timing": "warm"}, "timing policies: timing is cold in A and warm in B"),
        ({"timing_options": '{"cache":"dirty"}'}, "timing.cache is cold in A and dirty in B"),
        ({"data": "zeros"}, "data is normal in A and zeros in B"),
    ],
)
def test_unlike_runs_are_compared_only_when_told_to(results, columns, message):
    results.run("a", results.case({"x": 100}))
    results.run("b", results.case({"x": 50}, **columns))
    status, out, err = results.command("compare", "a", "b")
    assert (status, out, message in err, "--allow-mixed" in err) == (2, "", True, True)
    assert "1 faster" in _compare(results, "--allow-mixed")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a b", "no provider's case in common"),
        ("a profiled", "RUN_B has only profiled rows"),
        ("a a", "RUN_A and RUN_B are the same results (a)"),
        ("a nowhere", "unknown run 'nowhere'"),
        ("a a --fail-above nan", "expected a percentage"),
        ("a", "required: RUN_B"),
    ],
)
def test_bad_input_is_named(results, arguments, message):
    results.run("a", results.case({"x": 1}))
    results.run("b", results.case({"x": 1}, m=2))
    results.run("profiled", results.case({"x": 1}), extra='{"profiled":true}')
    status, out, err = results.command("compare", *arguments.split())
    assert (status, out, message in err) == (2, "", True)
