"""Each peer is replaced by a stand-in, which demands the peer's layouts and multiplies what it was passed."""

import pytest

from tests.providers.cases import PACKAGES
from tests.providers.stand_ins import deepgemm, dense, humming, marlin, sglang_moe, transformer_engine
from tests.providers.stand_ins.operands import install_module


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for package in PACKAGES.values():
        install_module(monkeypatch, package, __version__="0.35.0")
    for peer in (deepgemm, dense, humming, marlin, sglang_moe, transformer_engine):
        peer.install(monkeypatch)
