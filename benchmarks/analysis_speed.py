"""How quick are `analyze`, `report`, the report's pages and the table writer?

    python -m benchmarks.analysis_speed [--scale 0.1] [--search-only]

Commands run as a user runs them, in a fresh process, imports included. The episodes are synthetic (see
synthetic_run.py). The browser's figures need playwright, and chromium on PATH.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.synthetic_run import SyntheticRun, SyntheticSearch

QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)
# Each is timed in the page, until the frame that shows its result has been drawn.
ACTIONS = {
    "sort by speedup": "document.querySelectorAll('th.n button')[1].click()",
    "search": "search.value = 'correct 1_problem'; search.dispatchEvent(new Event('input'))",
    "clear the filters": "document.getElementById('clear').click()",
}
TIMED = """async () => {
    const start = performance.now();
    %s;
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""
# Linux starts a child's peak memory at its parent's, so a small process in between starts the command.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def command(*words):
    """Seconds, and peak memory in MB."""
    argv = [sys.executable, "-c", MEASURE, sys.executable, "-m", "kernelsweep.sweep.cli", *map(str, words)]
    result = subprocess.run(argv, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    seconds, kilobytes = map(float, result.stdout.split())
    return seconds, kilobytes / 1024


def show(work, seconds, megabytes=None):
    print(f"| {work} | {seconds:.3g} s | {f'{megabytes:.0f} MB' if megabytes else ''} |", flush=True)


def measure_analyze(folder, episodes):
    run = SyntheticRun(episodes, models=10, turns=1)
    measure_refresh(run, run.write(folder))
    for options in ([], ["--format", "json"], ["--compare", "model"]):
        seconds, megabytes = zip(*(command("analyze", folder, *options) for _ in range(3)), strict=True)
        show(
            f"`{' '.join(['analyze', *options])}`, {episodes:,} episodes",
            statistics.median(seconds),
            max(megabytes),
        )


def measure_refresh(run, writer):
    start = time.perf_counter()
    writer.refresh(run.ids[:64])
    show(f"Rewrite the rows of 64 of {len(run.ids):,} {run.turns}-turn episodes", time.perf_counter() - start)


def measure_report(folder, site, episodes):
    run = SyntheticRun(episodes, models=5, turns=5)
    measure_refresh(run, run.write(folder))
    show(f"`report`, {episodes:,} five-turn episodes", *command("report", folder, "-o", site))
    show("The same again, with nothing changed", *command("report", folder, "-o", site))


def write_search(folder, site, nodes=500):
    """Returns the episode's page."""
    run = SyntheticSearch(1, models=1, turns=nodes)
    run.write(folder)
    show(f"`report`, one search of {nodes} kernels", *command("report", folder, "-o", site))
    return site / "episodes" / f"{run.ids[0]}.html"


def in_browser(measure, path):
    if not (chromium := shutil.which("chromium")):
        print("chromium is not on PATH, so the pages were not timed.")
        return
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[*QUIET.split(), "--disable-sync"]
        )
        measure(browser.new_page(), path)


def measure_table(page, site):
    for name in ("index.html", "episodes.html"):
        start = time.perf_counter()
        page.goto((site / name).as_uri())
        show(f"Open {name}", time.perf_counter() - start)
    for name, script in ACTIONS.items():
        show(f"In the table, {name}", page.evaluate(TIMED % script) / 1000)


def measure_tree(page, path):
    # A reader comes from the episode table, so the browser's own start is no part of the figure.
    page.goto((path.parents[1] / "episodes.html").as_uri())
    start = time.perf_counter()
    page.goto(path.as_uri())
    page.evaluate(TIMED % "")
    seconds = time.perf_counter() - start
    show(
        f"Open the page of a search with {page.locator('.tree a').count()} nodes, until it is drawn", seconds
    )
    show("In its tree, choose a node", page.evaluate(TIMED % "location.hash = 'node-250'") / 1000)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="of 100,000 and 5,000 episodes")
    parser.add_argument("--search-only", action="store_true", help="time only the page of a 500-node search")
    args = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| Work | Time | Peak memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if not args.search_only:
            measure_analyze(folder / "large", round(100_000 * args.scale))
            measure_report(folder / "small", folder / "site", round(5_000 * args.scale))
            in_browser(measure_table, folder / "site")
        in_browser(measure_tree, write_search(folder / "search", folder / "search-site"))


if __name__ == "__main__":
    main()
