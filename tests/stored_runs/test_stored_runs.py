"""The runs that README.md lists open with every value kept, and those that were stopped go on."""

import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import kernelsweep
from kernelsweep.agents import prompts
from kernelsweep.agents.history import History
from kernelsweep.agents.outcome import outcome_of
from kernelsweep.agents.scripted import kernel
from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.records.rules import RULES_VERSION
from kernelsweep.sweep.cli import main
from kernelsweep.sweep.store.directory import RunDirectory, open_run, repair_tables
from kernelsweep.sweep.store.journals import Journals
from kernelsweep.sweep.store.state import read_state
from tests.agents.provider import Provider, call, say
from tests.service import kernels
from tests.service.server import Server
from tests.sweep import harness
from tests.sweep.harness import rows

HERE = Path(__file__).parent
RUNS = {
    "demo": HERE.parent / "analysis/format_v1",
    "stopped": HERE.parent / "sweep/format_v1_stopped",
    **{path.name: path for path in sorted((HERE / "format_v2").iterdir())},
}
# Of each row, in the order of its manifest.
RULES = {
    "demo": [1] * 9,
    "stopped": [1, 1, None, None, None, None],
    "continued": [1, 1, 2, 2, None, None],
    "finished": [2] * 8,
    "imported": [2] * 5,
    "search": [None] * 4,
    "served": [2] * 3,
}


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(RUNS[name], tmp_path / name)


def manifest(run):
    return json.loads((run / "manifest.json").read_text())


def changes(old, new, place=""):
    """Each stored value that is missing or different. What is added, or fills a null, loses nothing."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for name in old for each in changes(old[name], new.get(name), f"{place}.{name}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [each for at, item in enumerate(old) for each in changes(item, new[at], f"{place}[{at}]")]
    return [] if old is None or old == new else [(place, old, new)]


def table(run, name):
    found = rows(run, name)
    for row in found:
        row["settings"] = json.loads(row.get("settings") or "{}")
        if row.get("status") == "pending":  # nothing has judged it, so these are the row's latest writer's
            del row["kernelsweep_version"], row["device"]
    return found


@pytest.mark.parametrize("name", RUNS)
def test_the_journals_alone_give_every_stored_value(name, copy):
    run = copy(name)
    names = [folder.stem for folder in run.glob("*.parquet")]
    for each in names:
        shutil.rmtree(run / f"{each}.parquet")
    assert repair_tables(run)
    assert len(names) >= 3
    for each in names:
        assert changes(table(RUNS[name], each), table(run, each), each) == []
    assert [row["rules_version"] for row in rows(run)] == RULES[name]
    assert not any(row["journal_damage"] for row in rows(run))


@pytest.mark.parametrize("name", RUNS)
def test_every_event_keeps_its_values(name):
    for path in (RUNS[name] / "journals").iterdir():
        stored = [json.loads(line) for line in path.read_text().splitlines()]
        read = [event.model_dump(mode="json") for event in Journals(path.parent).read(path.stem)]
        assert changes(stored, read, path.name) == []


@pytest.mark.parametrize("name", RUNS)
def test_the_stored_tables_read_as_rebuilt_ones_do(name, copy):
    run = copy(name)
    assert repair_tables(run)
    columns = [
        "episode_id",
        "outcome",
        "cause",
        "strategy",
        "source_correct",
        "rules_version",
        "prompts_version",
    ]
    stored, rebuilt = (
        kernelsweep.read_episodes(each).select(columns).to_pylist() for each in (RUNS[name], run)
    )
    assert stored == rebuilt
    assert [row["rules_version"] for row in stored] == RULES[name]
    stored, rebuilt = (kernelsweep.analyze(each, where="status!=pending") for each in (RUNS[name], run))
    assert stored.to_pylist() == rebuilt.to_pylist()


@pytest.mark.parametrize("name", RUNS)
def test_writing_the_manifest_again_keeps_ids_audits_and_settings(name, copy):
    run, before = copy(name), manifest(RUNS[name])
    with open_run(run) as opened:
        opened.replan(opened.plan)
    after, reopened = manifest(run), RunDirectory(run)
    assert after["format_version"] == 3
    spelt_out = re.compile(r"\.config\.variants\..*\.(tools|strategy)$")
    kept = {key: before[key] for key in ("config", "problems", "episodes")}
    assert [each for each in changes(kept, after) if not spelt_out.match(each[0])] == []
    found = {reopened.audit_name(each) for each in reopened.plan.episodes if reopened.audit(each)}
    assert found == {path.stem for path in run.glob("preflight/audit-*")}


@pytest.mark.parametrize("name", ["demo", "stopped", "search", "finished"])
def test_the_time_spent_and_the_reason_for_stopping_are_kept(name):
    stored, state = json.loads((RUNS[name] / "state.json").read_text()), read_state(RunDirectory(RUNS[name]))
    assert (state.elapsed_s, state.stop_reason) == (stored["elapsed_s"], stored["stop_reason"])


def test_what_was_left_to_a_default_keeps_that_default():
    variants = RunDirectory(RUNS["search"]).plan.config.variants
    assert variants["beam"].strategy == {"name": "beam", "width": 2, "children": 1}
    assert [each.submit for each in variants.values()] == ["best", "best", "last", "best"]
    assert len(variants["refine"].tools) == 8 and "lookup_api" not in variants["refine"].offered_tools()


@pytest.mark.parametrize("name", RUNS)
def test_every_reading_command_opens_it_and_writes_nothing_in_it(name, copy, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelsweep.analysis.report.overview.Overview._figures", lambda *_: {})
    run = copy(name)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    outputs = (["report"], ["export", "--format", "kernelbench"])
    commands = [[each, run] for each in ("status", "tail", "analyze", "review")]
    commands += [
        [*words, run, "-o", tmp_path / words[0]] for words in outputs[: 1 if name == "search" else 2]
    ]
    for words in commands:
        assert main(list(map(str, words))) == 0, words
    assert len(list((tmp_path / "report/episodes").iterdir())) == len(RULES[name])
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_format_1_verdict_at_a_limit_becomes_a_step_of_its_own(tmp_path):
    source = RUNS["stopped"] / "journals/0a03342eb1938335.jsonl"
    *lines, _, _, ending = map(json.loads, source.read_text().splitlines())
    trim = {"type": "trimmed", "through_turn": 1, "at": 1.0, "elapsed_s": 1.0}
    lines = [*lines[:5], trim, *lines[5:], ending | {"stop_reason": "turns"}]
    (tmp_path / "e.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    history = History(Journals(tmp_path).read("e"))
    assert (history.final.id, history.final.parent_id, history.final.origin) == ("final", "3.1", "limit")
    assert (list(history.trims), history.damage) == ([3], [])
    outcome = outcome_of(history)
    assert (outcome.status, outcome.truncated, outcome.rules_version) == ("correct", True, 1)


def test_a_stored_copy_of_a_packaged_template_still_renders(copy):
    run = copy("search")
    stored = manifest(run)
    stored["config"]["variants"]["beam"] |= {
        "prompt_template": '{{ problem.source }}\n{% include "example_" ~ settings.backend ~ ".md" %}',
        "system_template": '{% if limits.optimises %}\n{% include "optimise.md" %}\n{% endif %}',
    }
    (run / "manifest.json").write_text(json.dumps(stored))
    variant = RunDirectory(run).plan.config.variants["beam"]
    system, task = prompts.opening(prompts.Task.sample(variant.eval_settings()), variant, False).messages
    assert "<<<<<<< SEARCH" in system["content"] and "load_inline" in task["content"]


def test_a_stopped_search_goes_on_without_asking_again_and_says_what_has_changed(copy):
    run, code = copy("search"), kernel("swiglu", "cpp", "fp32", "plain")
    journals = {path: path.read_bytes() for path in (run / "journals").iterdir()}

    def script(request):
        return call("measure_kernel", kernel_code=code) if "tools" in request.body else say(f"```\n{code}```")

    with Provider(script) as provider:
        endpoints = [f"models.scripted-{name}.api_base={provider.api_base}" for name in ("tools", "text")]
        said = harness.kernelsweep("resume", run, *endpoints)
    before, after = rows(RUNS["search"]), rows(run)
    assert [row["episode_id"] for row in after] == [row["episode_id"] for row in before]
    assert [(old["turns"], new["turns"]) for old, new in zip(before, after, strict=True)] == [
        (3, 6),
        (2, 4),
        (1, 2),
        (0, 2),
    ]
    assert len(provider.requests) == 3 + 2 + 1 + 2
    assert all(path.read_bytes().startswith(old) for path, old in journals.items())
    assert [(row["status"], row["rules_version"]) for row in after] == [("correct", RULES_VERSION)] * 4
    assert [row["prompts_version"].split("+")[:-1] for row in after] == [["2"], ["2"], ["2"], []]
    assert [row["rules_version"] for row in rows(run, "evaluations")[:3]] == [2, 2, 2]
    said = " ".join(said.split())
    assert re.findall(r"(\w+) was played with version 2,", said) == ["beam", "refine", "original"]
    assert f"judged by version 2, and goes on with {RULES_VERSION}" in said


def test_a_server_finishes_the_queued_job_and_keeps_its_variants_and_answers(copy):
    run = copy("served")
    for path in (run / "preflight/device-cpu.json", *run.glob("journals/*")):
        path.write_text(path.read_text().replace("AMD EPYC", "Another CPU"))
    assert repair_tables(run)
    before = table(run, "episodes")
    with Server(run_dir=run, **kernels.QUICK) as server:
        assert server.http.get("/jobs/right").json()["result"]["status"] == "correct"
        assert server.http.get("/jobs/queued?wait=300").json()["result"]["status"] == "rejected"
        answer = run / "jobs" / f"{digest('right')}.json"
        answer.write_bytes(b"0" * 64 + answer.read_bytes()[64:])  # as if this release had another setting
        first = RunDirectory(run).plan.episodes[0]
        code = RunDirectory(run).journals.read(first.episode_id)[0].kernel_code
        sent = {"id": "right", "problem": first.problem.source, "submission": code, "model": first.model}
        assert server.http.post("/jobs", json=sent).json()["result"]["status"] == "correct"
        for other in ({"submission": kernels.BROKEN}, {"settings": {"trials": 3}}, {"action": "check"}):
            assert server.http.post("/jobs", json=sent | other).status_code == 409
        job = {"problem": kernels.PROBLEM, "submission": kernels.BROKEN, "action": "check"}
        server.http.post("/evaluate", json=job | {"settings": {"trials": 2}}).raise_for_status()
        server.wait_for(lambda: not any((run / "queue").iterdir()))
    after = table(run, "episodes")
    assert changes(before, after[:3]) == []
    assert [row["device"] == "Another CPU" for row in after] == [True, True, True, False, False]
    stored = [row | {"device": None} for row in table(RUNS["served"], "episodes")]
    assert changes(stored, after[:3]) == []
    assert [row["rules_version"] for row in after] == [2, 2, 2, RULES_VERSION, RULES_VERSION]
    assert {row["variant"] for row in after} == {row["variant"] for row in before}


def test_rows_that_met_different_rules_are_not_pooled_in_silence(copy, tmp_path):
    def notes(run, **options):
        return " ".join(json.loads(kernelsweep.analyze(run, **options).schema.metadata[b"notes"]))

    run = copy("continued")
    pooled = notes(run, pool_devices=True)
    assert "rules (2 episodes met 1, 2 episodes met 2)" in pooled and "pooled in 2 groups" in pooled
    assert "No group holds more than one" in notes(run, by="model,rules_version", pool_devices=True)
    assert "rules" not in notes(RUNS["finished"])
    assert main(["export", str(run), "--format", "kernels", "-o", str(tmp_path / "best")]) == 0
    assert sorted(path.name[-6:] for path in (tmp_path / "best").glob("*/")) == ["rules1", "rules2"]


def test_regrading_brings_a_run_to_the_current_rules(copy):
    run = copy("imported")
    assert main(["regrade", str(run), "compile_baseline=false", "timing_budget_s=0.1", "trials=2"]) == 0
    after = pq.read_table(run / "episodes.parquet").to_pydict()
    assert (after["rules_version"], after["regrades"]) == ([RULES_VERSION] * 5, [2] * 5)
