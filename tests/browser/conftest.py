import pytest

from tests.browser.driving import CHROMIUM, PATIENCE_MS, chromium, serving


@pytest.fixture(scope="package")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not on the PATH")
    with chromium() as running:
        yield running


@pytest.fixture(scope="package")
def address(browser):
    with serving() as running:
        yield running


@pytest.fixture
def page(browser):
    """A fresh tab, which must ask nothing of any other host, and whose scripts must not fail."""
    context, requested, errors = browser.new_context(viewport={"width": 1280, "height": 1000}), [], []
    context.set_default_timeout(PATIENCE_MS)
    context.on("request", lambda request: requested.append(request.url))
    context.on("weberror", lambda error: errors.append(error.error))
    yield context.new_page()
    context.close()
    assert errors == []
    assert [url for url in requested if not url.startswith(("http://127.0.0.1", "blob:", "data:"))] == []
