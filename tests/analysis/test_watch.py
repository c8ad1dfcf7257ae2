"""`report --watch`, and the pages that it keeps up to date."""

import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from kernelsweep.agents.outcome import bad_problem
from kernelsweep.analysis.report import site
from kernelsweep.sweep.cli import main
from kernelsweep.sweep.store.lock import locked
from tests.analysis.journals import Journals, plan, reply


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "_POLL_S", 0.05)
    index = tmp_path / "site/index.html"

    def start(run):
        words = ["report", str(run), "-o", str(index.parent), "--watch"]
        watcher = threading.Thread(target=main, args=[words], daemon=True)
        watcher.start()
        while watcher.is_alive() and not index.exists():
            watcher.join(0.05)
        assert 'id="live"' in index.read_text()
        return watcher

    def finish(watcher):
        watcher.join(120)
        assert not watcher.is_alive()
        assert [path for path in index.parent.rglob("*.html") if 'id="live"' in path.read_text()] == []
        return index.read_text()

    return start, finish


@pytest.mark.usefixtures("no_figures")
def test_watching_follows_a_sweep_to_its_end(tmp_path, watch):
    start, finish = watch
    journals = Journals((plan("e"), []))
    writer = journals.write(tmp_path / "run")
    watcher = start(tmp_path / "run")
    journals.journals["e"] = [bad_problem("it needs eight ranks")]
    writer.refresh(["e"])
    assert "it needs eight ranks" in finish(watcher)


@pytest.mark.usefixtures("no_figures")
def test_watching_ends_when_the_sweep_stops_and_the_page_says_so(tmp_path, watch, cli):
    start, finish = watch
    run = shutil.copytree(Path(__file__).parent / "format_v1", tmp_path / "run")
    shutil.rmtree(run / "episodes.parquet")
    (run / "journals/0f153971596ecd9d.jsonl").unlink()
    cli("analyze", run)
    with locked(run):
        watcher = start(run)
    assert "Stopped with episodes unfinished: run" in finish(watcher)


@pytest.mark.usefixtures("no_figures")
def test_open_pages_follow_the_sweep_and_keep_what_the_reader_chose(tmp_path, visit):
    run, out = tmp_path / "run", tmp_path / "site"
    journals = Journals((plan("e"), [reply(1, reasoning="why")]), (plan("f", "other"), []))

    def advance():
        journals.journals["e"].append(reply(len(journals.journals["e"]) + 1))
        journals.write(run)
        site.write_report([run], out, live=True)

    advance()
    page = visit(out, "episodes.html")
    page.clock.install()
    page.reload()
    page.select_option("select[name=model]", "m")
    page.fill("#search", "relu")
    advance()
    page.clock.fast_forward(30_000)
    expect(page.locator("#episodes tbody td.n").nth(1)).to_have_text("3")
    expect(page.locator("#search")).to_be_focused()
    assert page.inner_text("#count") == "1 of 2 episodes"

    visit(out, "episodes/e.html").click("#turn-1 summary")
    advance()
    page.clock.fast_forward(30_000)
    page.locator("#turn-4").wait_for()
    expect(page.locator("#turn-1 .reasoning")).to_be_hidden()
