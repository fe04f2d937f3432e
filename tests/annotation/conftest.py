import os
import shutil

import numpy as np
import pytest

from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import jobs
from conclave_gpu.consensus.settings import Settings
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, make_cohort_table

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="session")
def table():
    """Cells of three samples; those of sample "c" with x and y below 200 have uniformly random markers."""
    cells = make_cohort_table({name: dict.fromkeys(MIXED_TYPE_COUNTS, 200) for name in ("a", "b", "c")})
    is_noise = (cells["sample"] == "c") & (cells["x"] < 200) & (cells["y"] < 200)
    noise = np.random.default_rng(0).uniform(0, 12, (is_noise.sum(), len(PANEL)))
    cells.loc[is_noise, PANEL] = noise.astype("f4")
    return cells


@pytest.fixture(scope="session")
def finished_run(table, tmp_path_factory):
    """Directory of a completed run with automatic annotations. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("finished")
    table.to_parquet(directory / "cells.parquet")
    settings = Settings.build({"input": {"markers": PANEL}})
    return jobs.run_pipeline(
        [directory / "cells.parquet"], directory / "run", settings, select_backend("cpu", None)
    ).path


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api", reason="install playwright to test the pages")
    if not (executable := os.environ.get("CONCLAVE_CHROMIUM") or shutil.which("chromium")):
        pytest.skip("install Chromium, or set CONCLAVE_CHROMIUM, to test the pages")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page_loader(browser):
    """Function that opens an HTML file offline.

    The test fails on any console message, page error, dialog or request for a non-file URL.
    """
    context = browser.new_context(viewport={"width": 1366, "height": 768}, offline=True)
    errors = []
    page = context.new_page()
    for event_name in "console", "pageerror", "dialog":
        page.on(event_name, lambda event: errors.append(str(event)))
    page.on("request", lambda request: request.url.startswith("file:") or errors.append(request.url))

    def open_page(path):
        page.goto(path.resolve().as_uri())
        page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
        return page

    yield open_page
    context.close()
    assert not errors
