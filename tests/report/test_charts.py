"""What each chart is drawn from."""

import json

from gemmexp.report import points
from gemmexp.report.charts import charts
from gemmexp.results.frames import annotated
from gemmexp.results.ranking import COLUMNS, ranking
from gemmexp.results.store import read_frame


def _points(results):
    sets, _ = points.point_sets(ranking(annotated(read_frame(sorted(results.folder.glob("results/*")), COLUMNS))))
    return sets


def test_a_case_that_two_jobs_share_is_drawn_for_both(results):
    for tp, us in ((8, 10), (16, 11)):
        results.run(f"tp{tp:02}", results.case({"x": us, "baseline": 20}, tp=tp))
    for found, tp in zip(_points(results), (8, 16), strict=True):
        assert f"tp={tp}" in found.caption
        drawn = [(point["provider"], point["median_us"], point["best"]) for point in found.points]
        assert drawn == [("x", 11, True), ("baseline", 20, False)]


def test_a_mean_over_fewer_shapes_is_marked(results):
    times = {"x": 1, "baseline": 2}
    results.run("r1", results.case(times), results.case(times, layer="o", n=64), results.case(times, recipe="int4"))
    (spec,) = (chart.spec for chart in charts(*_points(results)) if chart.name == "error")
    assert [point["covers"] for point in spec["datasets"]["points"]] == ["every shape", "only some shapes"]
    assert spec["layer"][0]["encoding"]["shape"]["field"] == "covers"


def _specs(results):
    return {chart.name: chart.spec for found in _points(results) for chart in charts(found)}


def _drawn(spec, fields):
    return [tuple(point[name] for name in fields.split()) for point in spec["datasets"]["points"]]


def test_the_winner_is_named_and_each_providers_share_of_it_is_drawn(results):
    times = {16: {"a": 9, "b": 10}, 64: {"a": 40, "b": 10}, 256: {"a": 20, "b": 20.1}}
    cases = [results.case(each | {"baseline": 5}, m=m) for m, each in times.items()]
    results.run("r1", *cases, results.case({"a": 1, "b": "wrong", "baseline": 5}, layer="alone", n=64))
    specs = _specs(results)
    assert _drawn(specs["speedup"], "M label") == [(16, "a"), (64, "b"), (256, "=a"), (16, "a")]
    shares = [(16, "a", 1), (16, "b", 0.9), (64, "a", 0.25), (64, "b", 1), (256, "a", 1), (256, "b", 20 / 20.1)]
    assert _drawn(specs["share"], "M provider share") == shares
    assert {spec["title"]["subtitle"].rpartition(", ")[2] for spec in specs.values()} == {"recipe=fp8"}


def test_each_provider_has_a_colour_of_its_own_and_keeps_it(results):
    results.run("r1", results.case({"lone": 1}, layer="o", n=64), results.case({"a": 1, "b": 2, "baseline": 3}))
    specs = _specs(results)
    marks = specs["roofline"]["layer"][-1], specs["share"]["spec"]["layer"][-1]
    scales = (mark["encoding"]["color"]["scale"] for mark in marks)
    roofline, share = (dict(zip(scale["domain"], scale["range"], strict=True)) for scale in scales)
    assert (list(roofline), len(set(roofline.values()))) == (["lone", "a", "b", "baseline"], 4)
    assert share == {name: roofline[name] for name in "ab"}


def test_equal_shapes_are_drawn_once_with_their_worst_error(results):
    times = {"a": 1, "baseline": 2}
    layers = [results.case(times, layer=name, error=error) for name, error in (("q", 0.01), ("o", 0.3), ("v", 0.02))]
    results.run("r1", *layers, results.case(times, layer="whole_64x512", n=64))
    specs = _specs(results)
    assert _drawn(specs["speedup"], "shape") == [("q, o and 1 more 1024x512",), ("whole_64x512",)]
    assert _drawn(specs["error"], "error shapes") == [(0.3, 2)]


def test_a_sweep_of_many_options_is_one_line(results):
    swept = [results.case({"a": 20 - tile}, provider_options=json.dumps({"tile": tile})) for tile in range(6)]
    results.run("r1", *swept, results.case({"b": 30}))
    assert _drawn(_specs(results)["share"], "provider candidate share") == [
        ("a (fastest options)", "a tile=5", 1),
        ("b", "b", 0.5),
    ]


def test_files_are_named_by_what_differs(results):
    differences = [{}, {"tp": 8, "n": 128}, {"model": "../My Model"}, {"model": "my-model"}]
    results.run("r1", *(results.case({"a": 1}, **columns) for columns in differences))
    names = ["tiny-tp1-time", "tiny-tp8-time", "my_model-tp1-time", "my_model-tp1-set2-time"]
    assert [name for name in _specs(results) if name.endswith("time")] == names


def test_m_counts_rows_under_the_grouped_op(results):
    experts = {"op": "grouped", "variant": "layer_fwd", "groups": 2, "routing": "uniform", "splits": "[8,8]"}
    results.run("r1", results.case({"a": 1, "baseline": 2}, **experts))
    results.run("r2", results.case({"a": 1, "baseline": 2}, **experts, tokens=4, model="served"))
    assert [found.m_title for found in _points(results)] == ["M (rows)", "M (tokens)"]
    for run, said in (("r1", (True, False)), ("r2", (False, True))):
        text = results.command("report", run, "--section", "crossovers")[1]
        assert ("M counts the rows" in text, "M counts tokens" in text) == said
