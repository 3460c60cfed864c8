"""`make lab` serves the tour, and its controls work in Chromium."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

pytestmark = pytest.mark.outside
ROOT = Path(__file__).parents[1]
PATIENCE = 180  # seconds
OFFLINE_LAB = (
    "--no-browser --LabApp.news_url=None --LabApp.extension_manager=readonly "
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
)
OFFLINE_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def lab(folder):
    """What the server says of itself. It serves a copy, since JupyterLab saves as it goes."""
    for name in ("notebooks", "data"):
        shutil.copytree(ROOT / name, folder / name)
    env = os.environ | {f"JUPYTER_{n}_DIR": str(folder / n) for n in ("CONFIG", "DATA", "RUNTIME")}
    command = ["make", "-f", ROOT / "Makefile", "--assume-old=setup", "lab"]
    command += [f"BIN={Path(sys.executable).parent}", f"ARGS={OFFLINE_LAB}"]
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not list(folder.glob("RUNTIME/jpserver-*-open.html")):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield json.loads(next(folder.glob("RUNTIME/jpserver-*.json")).read_text())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


@contextlib.contextmanager
def browser_page():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_BROWSER)
        page = browser.new_page(viewport={"width": 1300, "height": 5200})  # all cells are drawn
        page.set_default_timeout(1000 * PATIENCE)
        yield page


def test_the_tour_runs_and_answers_its_controls(tmp_path):
    from playwright.sync_api import expect

    with browser_page() as page, lab(tmp_path) as server:
        assert urlsplit(server["url"]).hostname in ("localhost", "127.0.0.1")
        assert page.goto(f"{server['url']}api/contents").status == 403
        page.goto(f"{server['url']}lab/tree/01-tour.ipynb?token={server['token']}")
        expect(page.locator(".jp-RenderedImage img")).to_be_visible()  # before anything has run
        expect(page.get_by_text("to get its controls")).to_be_visible()
        expect(page.get_by_text("| Idle")).to_be_visible()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_role("menuitem", name="Run All Cells", exact=True).click()

        picture = page.locator("img.widget-image")
        expect(page.get_by_text("Done: 6 measured.")).to_be_visible()
        expect(page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
        first = picture.screenshot()

        shown = picture.get_attribute("src")
        page.locator(".noUi-handle").press("Home")
        expect(page.locator(".widget-readout")).to_have_text("1")
        expect(picture).not_to_have_attribute("src", shown)
        expect(page.get_by_text("Done: 6 measured.")).to_be_visible()
        assert picture.screenshot() != first

        for name in ("float16", "int8", "q6_k", "q4_0", "q2_k", "q5_0", "iq4_nl", "nf4", "high"):
            page.get_by_role("button", name=name, exact=True).click()
        page.get_by_text("sweep all").click()
        expect(page.get_by_text(re.compile(r"^([3-9]|\d\d) of 165…"))).to_be_visible()
        page.get_by_role("button", name=re.compile(r"Stop$")).click()
        stopped = page.get_by_text(re.compile(r"Stopped after \d+ of 165"))
        expect(stopped).to_be_visible()
        page.locator(".jupyter-widget-Collapse-header").click()
        expect(page.locator(".jupyter-widget-Collapse-contents tbody tr").nth(3)).to_be_visible()

        expect(page.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)
        page.screenshot(path=tmp_path / "tour.png")
