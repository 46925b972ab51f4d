import shutil

import pytest

from tests.studio.driver import StudioPage, serve_studio

BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # no other host is reachable
]
TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        yield (browser := playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS))
        browser.close()


@pytest.fixture
def page(browser):
    page, urls, errors = browser.new_page(viewport={"width": 1280, "height": 1600}), [], []
    page.set_default_timeout(TIMEOUT_MS)
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert {url.split("/")[2].split(":")[0] for url in urls if url[:4] == "http"} == {"127.0.0.1"}
    assert not errors


@pytest.fixture
def studio(page, smoke, tmp_path):
    """The open page of the smoke model."""
    with serve_studio(smoke, tmp_path / "images") as url:
        yield StudioPage(page, url, tmp_path / "images")
