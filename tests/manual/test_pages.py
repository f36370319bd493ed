"""The manual is whole: its links lead somewhere, its commands are accepted, and it names all that is shipped."""

import re
import sys
from pathlib import Path

import pytest

from gemmexp.cli.arguments import parse
from gemmexp.cli.run import checked_command
from gemmexp.config.library import Library
from gemmexp.planning.plan import plan
from tests.manual.pages import PAGES, ROOT, examples, save, text

CONFIG = """{"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 2,
"vocab_size": 512}"""


def _prose(page):
    return re.sub(r"```.*?```", "", text(page), flags=re.DOTALL)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", _prose(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.is_file(), file
        assert not anchor or anchor in _anchors(target), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(re.findall(r"\]\((docs/\S+\.md)\)", text("README.md"))) == set(PAGES[1:])


@pytest.mark.parametrize("page", [page for page in PAGES if any(each.commands for each in examples(page))])
def test_every_command_is_accepted(page, tmp_path, monkeypatch):
    """Models on the hub, and runs to resume, are left to the tests that follow the guides."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("envs/vllm/bin").mkdir(parents=True)
    Path("envs/vllm/bin/python").symlink_to(sys.executable)
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    Path("config.json").write_text(CONFIG)
    Path("shapes.csv").write_text("N,K\n128,128")
    Path("loads.json").write_text("[1, 2]")
    for example in examples(page):
        if example.file:
            save(example)
        for command in example.commands:
            options = parse(command)
            overrides = getattr(options, "overrides", [])
            if overrides and not any(re.match(r"model\.path=\S+/|resume=", each) for each in overrides):
                assert all(plan(job) for job in checked_command(options).jobs), command


@pytest.mark.parametrize(
    ("group", "page"),
    [
        ("experiment", "configuration"),
        ("model", "models"),
        ("recipe", "recipes"),
        ("provider", "providers"),
        ("timing", "measurement"),
    ],
)
def test_all_that_is_shipped_is_in_a_table(group, page):
    lines = re.findall(r"^\| ([^|]*)\|", text(f"docs/{page}.md"), re.MULTILINE)
    assert set(Library().names(group)) - {"hf", "csv", "checkpoint"} <= set(re.findall(r"\w+", " ".join(lines)))
