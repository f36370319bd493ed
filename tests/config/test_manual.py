import re

from gemmexp.config.job import Settings
from gemmexp.planning.plan import plan
from tests.manual.pages import examples, text

PAGE = "docs/configuration.md"


def test_the_manual_has_every_key_and_no_other():
    assert set(re.findall(r"^\| `\+?(\w+)`", text(PAGE), re.MULTILINE)) == {"experiment", *Settings.model_fields}


def test_the_manuals_files_plan_what_they_say(compose):
    files = {each.file.relative_to("my"): each.code for each in examples(PAGE) if each.file}
    job = compose("+experiment=prefill", files=files)
    assert job.settings.provider["mine"].options == {"tile": 64}
    sizes = [(planned.case.m, planned.case.n, planned.case.groups) for planned in plan(job)]
    assert sizes == [(512, 1024, 4), (4096, 1024, 4), (512, 512, 4), (4096, 512, 4)]


def test_the_manuals_catalog_and_list_of_shapes_plan_what_they_say(compose, tmp_path):
    code = {each.language: each.code for each in examples("docs/models.md")}
    files = {"model/mine.yaml": code["yaml"], "a.csv": code["csv"]}
    catalog = plan(compose("model=mine", "tp=16", "m=1", files=files))
    assert [(each.case.m, each.case.n, each.case.k) for each in catalog] == [
        (1, 512, 4096),
        (2, 4096, 896),
        (1, 2000, 4096),
    ]
    assert [each.case.m for each in plan(compose("model=csv", f"model.path={tmp_path}/a.csv"))] == [16, 512, 4096]
