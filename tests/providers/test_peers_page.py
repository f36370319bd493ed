"""The commands on the manual's page about other libraries."""

import json
import re
import shlex

import pytest

from gemmexp.cli import main
from tests.providers.cases import CONF

PAGE = (CONF.parent / "docs/peers.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("overrides", re.findall(r"`gemmexp ((?:\+experiment|op=)[^`]*)`", PAGE))
def test_each_benchmarks_command_plans_cases(overrides, capsys):
    assert main(["plan", *shlex.split(overrides), "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)
