"""The chat page's tests run it in Chromium, against a real server."""

import os
import shutil
import threading
import time

import pytest
from chat_page import INSECURE_HOST
from playwright.sync_api import expect, sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def served_store(marker_store):
    return marker_store


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH, or in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def open_page(browser):
    """Fail if a tab contacts another host, violates the content security policy or throws."""
    violations, contexts = [], []

    def open_in_new_context(client, host="127.0.0.1", init_script="", **options):
        url = f"http://{host}:{client.base_url.port}/"
        context = browser.new_context(**options)
        contexts.append(context)
        context.add_init_script(init_script or ";")
        context.on("weberror", lambda event: violations.append(event.error))
        context.on("console", lambda line: "Policy" in line.text and violations.append(line.text))
        context.on("request", lambda event: event.url.startswith(url) or violations.append(event))
        page = context.new_page()
        page.goto(url)
        return page

    yield open_in_new_context
    for context in contexts:
        context.close()
    assert not violations


@pytest.fixture
def page(client, open_page):
    return open_page(client)


class SchedulerGate:
    """Blocks the server before each forward pass, so that a test can act in mid-answer."""

    def __init__(self, client, step):
        self._client, self._step = client, step
        self._semaphore = threading.Semaphore(1 << 20)

    def run_step(self, *arguments):
        self._semaphore.acquire(timeout=60)
        self._step(*arguments)

    def close(self):
        self._semaphore = threading.Semaphore(0)

    def allow_steps(self, step_count):
        self._semaphore.release(step_count)

    def open_until_idle(self):
        self.allow_steps(100_000)
        while self._client.get("../health", cast_to=object)["running"]:
            time.sleep(0.02)


@pytest.fixture
def scheduler_gate(client, monkeypatch):
    gate = SchedulerGate(client, client.served.engine.step)
    monkeypatch.setattr(client.served.engine, "step", gate.run_step)
    yield gate
    gate.open_until_idle()
