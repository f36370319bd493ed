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
