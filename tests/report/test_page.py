"""The HTML page in a browser with no network, and the charts as files."""

import base64
import os
import shutil
from xml.etree import ElementTree

import pytest
from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

from gemmexp.report import points

NAME = "</script><img src=x onerror=alert(1)>"
CHARTS = ["speedup", "share", "time", "tflops", "roofline", "error"]


@pytest.fixture
def sweep(results):
    for recipe, gain, error in (("fp8", 1.8, 0.04), ("int4", 2.5, 0.13)):
        cases = []
        for layer, n in (("qkv", 1024), (NAME, 4096)):
            for m in (1, 64, 4096):
                us = 10 + m * n / 1e4
                times = {"gemmexp": 3 + us / gain, NAME: 6 + us / gain, "baseline": us}
                cases.append(results.case(times, 0.05, error, layer=layer, model=NAME, n=n, m=m, recipe=recipe))
        results.run(recipe, *cases)
    return results


@pytest.fixture
def browser(tmp_path):
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--window-size=1280,1000"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in [*flags, f"--user-data-dir={tmp_path / 'profile'}"]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        yield browser


def test_the_page_draws_every_chart_offline_and_keeps_names_as_text(sweep, browser, tmp_path):
    sweep.report("--output", tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())
    wait, find = WebDriverWait(browser, 60, poll_frequency=0.1), browser.find_elements
    wait.until(lambda _: len(find("css selector", ".chart .vega-actions")) == len([*CHARTS, "advice"]))
    marks = {name: find("css selector", f"#{name} .role-mark:is(.mark-symbol, .mark-rect) path") for name in CHARTS}
    # Two shapes at three sizes: two providers in each of two recipes, and one baseline.
    assert [len(found) for found in marks.values()] == [12, 24, 30, 30, 30, 6]
    assert len(find("css selector", "#time .mark-area.role-mark path")) == 10
    assert NAME in [cell.text for cell in find("tag name", "td")]

    ActionChains(browser).scroll_to_element(marks["speedup"][-1]).move_to_element(marks["speedup"][-1]).perform()
    wait.until(lambda _: any(NAME in tip.text for tip in find("id", "vg-tooltip-element")))
    save = find("css selector", "#roofline .vega-actions a[download$='.png']")[0]
    browser.execute_script("arguments[0].dispatchEvent(new MouseEvent('mousedown'))", save)
    wait.until(lambda _: save.get_attribute("href").startswith("data:image/png"))
    assert base64.b64decode(save.get_attribute("href").partition(",")[2]).startswith(b"\x89PNG")

    assert not find("tag name", "img")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_each_chart_is_also_an_svg_file(sweep, tmp_path):
    listed = sweep.report("--format", "svg", "--output", tmp_path / "charts")
    assert sorted(listed.splitlines()) == sorted(
        str(tmp_path / "charts" / f"{name}.svg") for name in ["advice", *CHARTS]
    )
    assert all(NAME in "".join(ElementTree.parse(path).getroot().itertext()) for path in listed.splitlines())


def test_devices_never_share_a_chart_and_what_is_left_out_is_said(results, tmp_path, monkeypatch):
    monkeypatch.setattr(points, "MOST_SETS", 2)
    for device in "abc":
        results.run(
            device, results.case({"x": 1, "baseline": 2}, op="quantize", variant="plain", m=None), device=device
        )
    status, _, err = results.command("report", results.folder, "--format", "png", "--output", tmp_path / "charts")
    files = {path.name: path.read_bytes()[:4] for path in (tmp_path / "charts").iterdir()}
    assert files == {"a-bandwidth.png": b"\x89PNG", "b-bandwidth.png": b"\x89PNG"}
    assert (status, "leave out 2 measurements" in err) == (0, True)
