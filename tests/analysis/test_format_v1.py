"""Every later version must open format_v1/, a real run of the scripted demo. Never make it again."""

import html
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from kernelsweep.analysis.api import analyze

FIXTURE = Path(__file__).parent / "format_v1"
TABLES = ("episodes", "turns", "evaluations")
CORRECT = {"careful": 3, "cheating": 0, "repairing": 3}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def stored(run_dir, table):
    return pq.read_table(run_dir / f"{table}.parquet")


def correct_counts(cli, run):
    return {
        row["model"]: row["correct_episodes"]
        for row in json.loads(cli("analyze", run, "--format", "json").out)
    }


def test_status_and_analyze_open_it(run, cli):
    status = json.loads(cli("status", run, "--json").out)
    assert (status["state"], status["statuses"]) == ("finished", {"correct": 6, "rejected": 3})
    assert correct_counts(cli, run) == CORRECT
    assert "reject" in analyze(run, show="flagged")["review"].to_pylist()


def test_the_report_holds_every_kernel_reply_and_result(run, cli, tmp_path):
    cli("report", run, "-o", tmp_path / "site")
    pages = {path.stem: html.unescape(path.read_text()) for path in (tmp_path / "site/episodes").iterdir()}
    assert len(pages) == 9
    for row in stored(FIXTURE, "episodes").to_pylist():
        assert row["kernel_code"] in pages[row["episode_id"]]
        assert row["reference_code"] in pages[row["episode_id"]]
    for turn in stored(FIXTURE, "turns").to_pylist():
        for text in (turn["text"], turn["reasoning"], *(call["output"] for call in turn["calls"])):
            assert text in pages[turn["episode_id"]]


def within(old, new):
    """Later versions may add columns and fields, and change none."""
    if isinstance(old, dict):
        return all(name in new and within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == (pytest.approx(new) if isinstance(new, float) else new)


def test_its_journals_rebuild_the_same_tables(run, cli):
    for table in TABLES:
        shutil.rmtree(run / f"{table}.parquet")
    assert correct_counts(cli, run) == CORRECT
    for table in TABLES:
        old, new = (stored(each, table).to_pylist() for each in (FIXTURE, run))
        for row in (*old, *new):
            row["settings"] = json.loads(row.get("settings") or "{}")
        assert within(old, new), table


def test_analyze_catches_up_with_journals_that_a_crash_left_ahead_of_the_tables(run, cli):
    (row, *_) = (row for row in stored(run, "episodes").to_pylist() if row["model"] == "careful")
    journal = run / "journals" / f"{row['episode_id']}.jsonl"
    whole = journal.read_bytes()
    journal.write_bytes(whole[: len(whole) // 2])
    (run / "episodes.parquet/part-00000.parquet").write_bytes(b"damaged")
    assert correct_counts(cli, run) == CORRECT | {"careful": 2}
    journal.write_bytes(whole)
    assert correct_counts(cli, run) == CORRECT


@pytest.mark.usefixtures("no_figures")
def test_the_report_rebuilds_missing_transcripts(run, cli, tmp_path):
    shutil.rmtree(run / "turns.parquet")
    cli("report", run, "-o", tmp_path / "site", "--where", "model=cheating")
    pages = [path.read_text() for path in (tmp_path / "site/episodes").iterdir()]
    assert ['id="turn-1"' in page for page in pages] == [True] * 3
