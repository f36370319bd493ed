import hashlib
import importlib
import sys

import pytest

from gemmexp.providers.versions import package_hash, source_version

FILES = {
    "mine.py": "import json, torch, at_top\ndef f():\n    from lazy.space.deep import inner\n    open('kernel.cu')",
    "at_top.py": "def g():\n    import importlib, mine, absent\n    importlib.import_module('by_name')",
    "by_name.py": "",
    "in_option.py": "",
    "kernel.cu": "",
    "lazy/__init__.py": "raise SystemExit('not to be imported')",
    "lazy/space/deep/inner.py": "from ...sibling import name",
    "lazy/sibling.py": "",
    "lazy/unused.py": "",
    "unrelated.py": "import mine",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in ("mine", "at_top", "by_name", "kernels_of_mine"):
        sys.modules.pop(name, None)


def test_a_version_follows_what_a_module_can_import_and_nothing_else(folder):
    importlib.import_module("mine")
    changed = set()
    for name in FILES:
        before = source_version.__wrapped__("mine", "in_option.Helper")
        (folder / name).write_text(FILES[name] + "\n# edited")
        if source_version.__wrapped__("mine", "in_option.Helper") != before:
            changed.add(name)
    assert FILES.keys() - changed == {"lazy/unused.py", "unrelated.py"}


def test_a_module_that_stands_alone_keeps_its_released_version(folder):
    importlib.import_module("by_name")
    assert source_version.__wrapped__("by_name") == f"source-{hashlib.sha256(b'').hexdigest()[:8]}"


def test_a_packages_hash_follows_its_sources_only(folder):
    (folder / "kernels_of_mine/csrc").mkdir(parents=True)
    package, hashes = importlib.import_module("kernels_of_mine"), []
    for name in ("a.py", "csrc/b.cuh", "csrc/c.cu", "d.json", "e.pyc"):
        (folder / "kernels_of_mine" / name).write_text("")
        hashes.append(package_hash.__wrapped__(package))
    assert len(set(hashes)) == 4 and hashes[-1] == hashes[-2]
