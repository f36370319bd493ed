import re
from pathlib import Path

from gemmexp.config.job import Settings
from gemmexp.planning.plan import plan

MANUAL = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")


def test_the_manual_has_every_key_and_no_other():
    assert set(re.findall(r"^\| `\+?(\w+)`", MANUAL, re.MULTILINE)) == {"experiment", *Settings.model_fields}


def test_the_manuals_files_plan_what_they_say(compose):
    files = dict(re.findall(r"```yaml\n# my/([\w/]+\.yaml)[^\n]*\n(.*?)```", MANUAL, re.DOTALL))
    job = compose("+experiment=prefill", files=files)
    assert job.settings.provider["mine"].options == {"tile": 64}
    sizes = [(planned.case.m, planned.case.n, planned.case.groups) for planned in plan(job)]
    assert sizes == [(512, 1024, 4), (4096, 1024, 4), (512, 512, 4), (4096, 512, 4)]


def test_the_manuals_catalog_and_list_of_shapes_plan_what_they_say(compose, tmp_path):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    examples = dict(re.findall(r"```(csv|yaml)\n(.*?)```", page, re.DOTALL))
    files = {"model/mine.yaml": examples["yaml"], "a.csv": examples["csv"]}
    catalog = plan(compose("model=mine", "tp=16", "m=1", files=files))
    assert [(each.case.m, each.case.n, each.case.k) for each in catalog] == [
        (1, 512, 4096),
        (2, 4096, 896),
        (1, 2000, 4096),
    ]
    assert [each.case.m for each in plan(compose("model=csv", f"model.path={tmp_path}/a.csv"))] == [16, 512, 4096]
