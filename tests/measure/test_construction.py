"""Providers are built as Hydra builds any `_target_`."""

from fractions import Fraction

import pytest

from gemmexp.providers.own import Reference
from gemmexp.spec.messages import ProviderSpec


def test_a_nested_target_arrives_as_an_object_and_text_stays_text(screen):
    given = {}

    class Takes(Reference):
        def __init__(self, **options):
            given.update(options)

    half = {"_target_": "fractions.Fraction", "_args_": [1, 2]}
    options = {"share": half, "several": [{"share": half}], "text": "${HOME} ???", "plain": {"tile": [64]}}
    assert screen(Takes, options).status == "ok"
    assert given == options | {"share": Fraction(1, 2), "several": [{"share": Fraction(1, 2)}]}
    assert (type(given["several"]), type(given["several"][0])) == (list, dict)


@pytest.mark.parametrize(
    ("target", "status", "reason"),
    [
        ("needy.Mine", "unavailable", "needs the module absent_library,"),
        ("absent_module.Mine", "error", "absent_module"),
        ("gemmexp.providers.own.Absent", "error", "gemmexp.providers.own.Absent"),
        ("broken.Mine", "error", "ZeroDivisionError"),
        ("code.Mine", "error", "one of Python's own modules"),
        ("fractions.Fraction", "error", "subclass of gemmexp.Provider"),
    ],
)
def test_a_target_that_cannot_be_built_names_the_cause(measure, tmp_path, monkeypatch, target, status, reason):
    (tmp_path / "needy.py").write_text("import absent_library")
    (tmp_path / "broken.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    outcome = measure(ProviderSpec("mine", target))["mine"]
    assert outcome.status == status and reason in outcome.reason
