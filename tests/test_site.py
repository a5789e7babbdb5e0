"""The website of `make site`: its files, and its pages in headless Chromium."""

import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_markdown_cell, new_notebook
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import hyperdn_lib as hd

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = [path.relative_to(ROOT).with_suffix(".html").as_posix() for path in (*NOTEBOOKS, *ROOT.glob("docs/*.md"))]
PAGES += ["docs/site/api.html", "results/laptop/README.html", "CHANGELOG.html"]
OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def build_site(source_directory, output_directory):
    options = ["--quiet", "--fail-on-warning", "--conf-dir", ROOT / "docs/site", source_directory, output_directory]
    return subprocess.run([sys.executable, "-m", "sphinx", *options], capture_output=True, text=True)


def test_site_is_complete_and_self_contained(site_directory):
    """Every page is in the navigation, every link resolves, and no page loads a remote file."""
    pages = {path: BeautifulSoup(path.read_bytes(), "html.parser") for path in site_directory.rglob("*.html")}
    anchors = {path: {"", *(tag["id"] for tag in page.select("[id]"))} for path, page in pages.items()}
    assert {link["href"] for link in pages[site_directory / "index.html"].select(".sidebar-tree a")} == set(PAGES)
    for path, page in pages.items():
        for tag in page.select("a[href], link[href], [src]"):
            url = urlsplit(tag.get("href") or tag["src"])
            if url.scheme or url.netloc:
                assert tag.name == "a" or url.scheme == "data", (path, tag)
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            assert target.is_file(), (path, tag)
            assert target not in anchors or unquote(url.fragment) in anchors[target], (path, tag)
    assert {f"hyperdn_lib.{name}" for name in hd.__all__} <= anchors[site_directory / "docs/site/api.html"]
    for notebook in NOTEBOOKS:
        page = pages[site_directory / "notebooks" / f"{notebook.stem}.html"]
        outputs = [output for cell in json.loads(notebook.read_bytes())["cells"] for output in cell.get("outputs", [])]
        assert len(page.select(".cell_output img")) >= sum("image/png" in output.get("data", {}) for output in outputs)
        assert not page.select("script[type*=widget], details[open]"), notebook


def open_page(browser, url):
    browser.get(url)
    browser.execute_async_script("Promise.resolve(window.MathJax?.startup?.promise).then(() => arguments[0]())")


def check_pages(browser, base_url):
    """At both widths, no page is wider than the screen and every equation is typeset."""
    equation_count = 0
    for width in (1280, 390):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        for page in ["index.html", *PAGES]:
            open_page(browser, f"{base_url}/{page}")
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width, page
            assert not browser.find_elements(By.CSS_SELECTOR, "mjx-merror, .math:not(:has(mjx-container))"), page
            equation_count += len(browser.find_elements(By.CSS_SELECTOR, "mjx-container"))
    assert equation_count
    assert not [entry for entry in browser.get_log("browser") if "favicon" not in entry["message"]]


def check_interaction(browser, base_url):
    """An answer unfolds, and the search finds a notebook."""
    open_page(browser, f"{base_url}/notebooks/{NOTEBOOKS[1].stem}.html")
    answer = browser.find_element(By.TAG_NAME, "details")
    folded_height = answer.size["height"]
    answer.find_element(By.TAG_NAME, "summary").send_keys(" ")
    assert answer.size["height"] > folded_height
    browser.get(f"{base_url}/search.html?q=oracle")
    WebDriverWait(browser, 60).until(lambda _: browser.find_elements(By.CSS_SELECTOR, ".search a[href^='notebooks/']"))


@pytest.fixture
def browser():
    if not (driver_path := shutil.which("chromedriver")):
        pytest.skip("needs Chromium, and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses to run as root
    for flag in ["--headless", "--disable-gpu", *OFFLINE_FLAGS, *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield driver


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    process = build_site(ROOT, directory := tmp_path_factory.mktemp("site").resolve())
    assert process.returncode == 0, process.stderr
    return directory


def test_site_works_at_desktop_and_phone_widths(browser, site_directory):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site_directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            check_pages(browser, base_url := f"http://127.0.0.1:{server.server_port}")
            check_interaction(browser, base_url)
        finally:
            server.shutdown()


def test_broken_internal_links_fail_the_build(tmp_path):
    for name in ("docs/page.md", "results/laptop/README.md", "CHANGELOG.md", "docs/site/api.rst"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Title\n=====\n")
    (tmp_path / "notebooks").mkdir()
    nbformat.write(new_notebook(cells=[new_markdown_cell("# Title")]), tmp_path / "notebooks/00.ipynb")
    (tmp_path / "README.md").write_text(
        "# Title\n\n[a](docs/page.md#title) [b](absent.md) [c](docs/page.md#no-heading)\n"
    )
    process = build_site(tmp_path, tmp_path / "_site")
    warnings = [line for line in process.stderr.splitlines() if "WARNING" in line]
    assert process.returncode == 1 and len(warnings) == 2, process.stderr
    assert "absent" in warnings[0] and "no-heading" in warnings[1]
