"""Measure the size of both HTML pages, the time to write them, and their response time in Chromium.

python -m bench.annotation.pages [--cells 10000000] [--samples 500]     on a simulated cohort
python -m bench.annotation.pages --run RUN                              on a completed run
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import jobs
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.evaluation.tissue import MARKERS, simulate_tissue_cohort
from conclave_gpu.results.outputs import write_tables

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
ACTIONS = {
    "annotate.html": {
        "next cluster": lambda page: page.keyboard.press("ArrowDown"),
        "type a letter": lambda page: page.keyboard.type("T"),
        "other method": lambda page: page.get_by_role("tab").last.click(),
    },
    "report.html": {
        "next sample": lambda page: page.click("#later"),
        "reorder samples": lambda page: page.locator(".pager select").first.select_option(index=1),
    },
}


def create_simulated_run(directory, n_cells, n_samples):
    write_tables(directory / "cohort.parquet", [simulate_tissue_cohort(n_cells, n_samples)])
    settings, backend = Settings.build({"input": {"markers": MARKERS}}), select_backend("auto", None)
    return jobs.run_pipeline(
        [directory / "cohort.parquet"], directory / "run", settings, backend, write_reports=False
    ).path


def time_action(page, action):
    """Return the seconds from the start of `action(page)` until the next frame is rendered."""
    start = time.perf_counter()
    action(page)
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
    return time.perf_counter() - start


def measure_pages(run_directory):
    start, cpu_start = time.perf_counter(), time.process_time()
    jobs.write_run_reports(run_directory)
    print(
        f"Writing both: {time.perf_counter() - start:.2f} s ({time.process_time() - cpu_start:.2f} s of CPU)"
    )
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True)
        for name, actions in ACTIONS.items():
            path = (run_directory / name).resolve()
            steps = {"open": lambda page, path=path: page.goto(path.as_uri()), **actions}
            timings = [
                f"{action_name} {time_action(page, action):.2f} s" for action_name, action in steps.items()
            ]
            print(f"{name}: {path.stat().st_size / 1e6:.1f} MB; {', '.join(timings)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=10_000_000)
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--run", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measure_pages(options.run or create_simulated_run(Path(directory), options.cells, options.samples))


if __name__ == "__main__":
    main()
