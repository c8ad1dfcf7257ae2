import itertools
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kernelsweep.sweep.cli import main

QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


@pytest.fixture
def bare(tmp_path):
    """Writes rows as a Parquet file that has only the columns that they name."""
    numbers = itertools.count()

    def write(rows, name=None):
        rows = [{"model": "m", "variant": "v", **row} for row in rows]
        names = dict.fromkeys(name for row in rows for name in row)
        path = tmp_path / (name or f"table{next(numbers)}.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
        return path

    return write


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing them is most of a small report's time."""
    monkeypatch.setattr("kernelsweep.analysis.report.overview.Overview._figures", lambda *_: {})


@pytest.fixture
def cli(capsys):
    def run(*words, code=0):
        assert main([str(word) for word in words]) == code
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def browser():
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if executable is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=[*QUIET.split(), "--disable-sync"])


@pytest.fixture
def visit(browser):
    """Fails the test if a page logs anything, runs injected code, or asks for a file outside the report."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(15_000)
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("requestfailed", lambda request: problems.append(request.url))

    def go(site, address="index.html"):
        page.on("request", lambda each: each.url.startswith(site.as_uri()) or problems.append(each.url))
        page.goto(f"{site.as_uri()}/{address}")
        return page

    yield go
    assert page.evaluate("window.ran") is None
    page.close()
    assert problems == []
