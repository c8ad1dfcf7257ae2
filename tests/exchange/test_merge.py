"""With journals that are written by hand. tests/sweep/test_going_on.py resumes a merged run for real."""

import shutil
from pathlib import Path

import pytest

from kernelsweep.agents.events import planned_id
from kernelsweep.analysis.api import analyze, read_episodes
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.sweep.store.directory import RunDirectory, open_run
from tests.analysis.journals import CARD, TOO_FAST, correct, played
from tests.exchange.runs import column, command, planned_run
from tests.sweep.harness import rows
from tests.sweep.test_store import extended


def run_of(folder, *words, finished=None, problems=1):
    return planned_run(
        folder, lambda: played(correct(2.0, TOO_FAST)), *words, finished=finished, problems=problems
    )


def merged(tmp_path, *runs):
    assert command("merge", *runs, "-o", tmp_path / "merged") == 0
    return tmp_path / "merged"


def cells(plan):
    return sorted((each.model, each.problem.name, each.variant, each.sample) for each in plan.episodes)


def test_a_copy_counts_once_as_far_as_it_has_come_with_its_review(tmp_path):
    old = run_of(tmp_path / "old", "samples=2", finished=1)
    new = shutil.copytree(old, tmp_path / "new")
    first, second = (each.episode_id for each in RunDirectory(old).plan.episodes)
    with open_run(new) as run:
        for event in played(correct(3.0), "other"):
            run.journals.append(second, event)
    command("review", old, first, "--reject", "it caches")
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    both = merged(tmp_path, new, old)
    assert (column(both, "outcome"), column(both, "speedup")) == (["rejected", "correct"], [2, 3])
    assert {path: path.read_bytes() for path in old.rglob("*") if path.is_file()} == before


def test_a_review_does_not_pass_to_another_kernel_that_a_copy_went_on_to(tmp_path):
    first = planned_run(tmp_path / "first", lambda: played(correct(2.0))[:4])
    second = shutil.copytree(first, tmp_path / "second")
    (key,) = column(first, "episode_id")
    for folder, code in ((first, "cheat"), (second, "longer and honest")):
        with open_run(folder) as run:
            for event in played(correct(2.0), code)[4:]:
                run.journals.append(key, event)
    assert command("review", first, key, "--reject", "it caches") == 0
    (row,) = rows(merged(tmp_path, first, second))
    assert (row["kernel_code"], row["outcome"]) == ("longer and honest", "correct")


def test_episodes_that_were_played_apart_become_further_samples(tmp_path):
    runs = [run_of(tmp_path / name, "samples=2") for name in "ab"]
    both = merged(tmp_path, *runs)
    ids = column(both, "episode_id")
    assert column(both, "sample") == [0, 1, 2, 3] and len(set(ids)) == 4
    assert list(map(planned_id, ids)) == column(runs[0], "episode_id") * 2  # which seeds a strategy
    assert analyze([both, *runs], by="model")["episodes"].to_pylist() == [4]
    assert len({each.episode_id for each in extended(both, "samples=5").episodes} - set(ids)) == 1
    assert command("merge", both, *runs, "-o", tmp_path / "again") == 0
    assert column(tmp_path / "again", "episode_id") == ids


def test_a_resume_keeps_every_episode_and_fills_the_gaps_only_when_the_grid_grows(tmp_path):
    first = run_of(tmp_path / "a", "models=[careful]", "variants=[original]", problems=2)
    second = run_of(tmp_path / "b", "models=[repairing]", "variants=[single_turn]", "samples=2")
    both = merged(tmp_path, first, second)
    union = sorted(cells(RunDirectory(first).plan) + cells(RunDirectory(second).plan))
    assert cells(RunDirectory(both).plan) == cells(extended(both, "budget.max_cost_usd=5")) == union
    grown = extended(both, "samples=3")
    assert set(RunDirectory(both).plan.episodes) < set(grown.episodes) and len(grown.episodes) == 2 * 2 * 3


@pytest.mark.parametrize(
    ("word", "difference"),
    [
        ("evaluator.atol=0.01", "variants.original.atol: None -> 0.01"),
        ("models.careful.temperature=0.5", "models.careful.temperature: None -> 0.5"),
        ("samples=1", "device: Card A -> Card B"),
    ],
)
def test_runs_that_met_other_conditions_are_refused_and_nothing_is_written(
    tmp_path, capsys, word, difference
):
    runs = [run_of(tmp_path / "a"), run_of(tmp_path / "b", word)]
    for folder, name in zip(runs, ("Card A", "Card B"), strict=True):
        with open_run(folder) as run:
            run.save_device("cpu", CARD.model_copy(update={"name": name}))
    assert command("merge", *runs, "-o", tmp_path / "merged") == 2
    assert difference in capsys.readouterr().err and not (tmp_path / "merged").exists()


def test_a_failure_keeps_the_driver_of_the_run_that_it_came_from(tmp_path):
    runs = [planned_run(tmp_path / name, lambda: played(Verdict(status="compile_error"))) for name in "ab"]
    for folder in runs:
        with open_run(folder) as run:
            run.save_device("cpu", CARD.model_copy(update={"driver": folder.name}))
    assert column(merged(tmp_path, *runs), "driver") == ["a", "b"]


def test_a_run_that_is_being_written_or_lacks_journals_is_refused_as_is_a_target_in_use(tmp_path, capsys):
    first, second = run_of(tmp_path / "a"), run_of(tmp_path / "b")
    assert command("merge", first, "-o", second) == 2
    with open_run(first):
        assert command("merge", first, second, "-o", tmp_path / "merged") == 2
    shutil.rmtree(first / "journals")
    assert command("merge", first, second, "-o", tmp_path / "merged") == 2
    said = capsys.readouterr().err
    assert all(each in said for each in ("already holds a run", "is being written", "no journal"))


def test_a_run_of_an_earlier_release_merges_whole(tmp_path):
    old = Path(__file__).parents[1] / "stored_runs/format_v2/finished"
    both, names = merged(tmp_path, old), ["episode_id", "outcome", "speedup", "redos", "problem_notes"]
    before, after = (read_episodes(run).select(names).sort_by("episode_id") for run in (old, both))
    assert after.equals(before) and len(rows(both, "turns")) == len(rows(old, "turns"))
