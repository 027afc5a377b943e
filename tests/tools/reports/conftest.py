"""Headless browsers for the page's tests: Chromium, and with ``-m slow`` Firefox. They open only local files."""

import shutil

import pytest

PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox-esr", "firefox"),
}
LAUNCH = {
    "chromium": {"args": ["--disable-background-networking"]},
    "firefox": {
        "channel": "moz-firefox",  # an unpatched Firefox, driven through WebDriver BiDi
        "firefox_user_prefs": {
            "network.dns.disabled": True,
            "network.proxy.type": 0,
            "network.captive-portal-service.enabled": False,
            "network.connectivity-service.enabled": False,
        },
    },
}


@pytest.fixture(scope="module")
def driver():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as found:
        yield found


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request, driver):
    name = request.param
    path = next(filter(None, map(shutil.which, PROGRAMS[name])), None)
    if path is None:
        pytest.skip(f"needs {name} on the PATH")
    started = getattr(driver, name).launch(executable_path=path, **LAUNCH[name])
    yield started
    started.close()


@pytest.fixture(scope="module")
def tab(browser):
    """One for most tests, since opening a tab costs more than most of them do."""
    return browser.new_page()


@pytest.fixture
def show(browser, tab, tmp_path):
    """Opens a page. The test fails on any console message, error or request."""
    extra, noise, urls = [], [], []
    listeners = {
        "console": lambda message: noise.append(message.text),
        "pageerror": lambda error: noise.append(error),
        "request": lambda request: request.url in (*urls, "data:,") or noise.append(request.url),
    }

    def listen(page):
        for event, listener in listeners.items():
            page.on(event, listener)
        return page

    def show(html, ready=True, width=1360, **options):
        path = tmp_path / f"report{len(urls)}.html"
        path.write_text(html, "utf-8")
        urls.append(path.as_uri())
        page = tab
        if options:
            extra.append(page := listen(browser.new_page(**options)))
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(urls[-1])
        if ready:
            page.wait_for_selector("body[data-ready]")
        return page

    listen(tab)
    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    if tab.url.startswith("file:"):
        tab.evaluate("localStorage.clear()")
    for page in extra:
        page.close()
    assert not noise
