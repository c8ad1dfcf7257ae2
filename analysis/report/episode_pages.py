"""A page for each episode, and the source files that its command needs."""

import hashlib
from collections.abc import Sequence
from typing import Any

from kernelsweep.agents.outcome import UNFINISHED
from kernelsweep.analysis.report import pages, tree
from kernelsweep.analysis.report.attempts import calls_by_turn, diff
from kernelsweep.analysis.report.catalog import Catalog
from kernelsweep.analysis.report.details import Details
from kernelsweep.analysis.report.folder import Folder
from kernelsweep.analysis.report.reproduce import command, stands_alone
from kernelsweep.analysis.tables.reader import RunTables, rows_of

# A longer transcript is megabytes of text. It gets a page of its own, so that the tree opens quickly.
MAX_TURNS_ON_PAGE = 100

_TURN_COLUMNS = (
    *("episode_id", "turn", "prompt", "reasoning", "text", "calls", "notices", "finish_reason"),
    *("tokens_in", "tokens_out", "cost_usd", "wall_s", "llm_s", "build_s", "queue_s", "gpu_s", "follows"),
)
_VERDICT_COLUMNS = (
    *("episode_id", "action", "origin", "final", "status", "error", "speedup", "flags", "device", "settings"),
    *("profile", *tree.COLUMNS),
)


def write_episode_pages(folder: Folder, catalog: Catalog, runs: Sequence[RunTables], live: bool) -> None:
    details = {
        run.name: (Details(run, "turns", _TURN_COLUMNS), Details(run, "evaluations", _VERDICT_COLUMNS))
        for run in runs
    }
    for index, row in enumerate(rows_of(catalog.episodes)):
        turns, evaluations = details[row["run"]]
        files = _write_sources(folder, row, catalog.pages[index])
        reloads = live and row["status"] in UNFINISHED
        # Only the episode's row is hashed: any event that changes its transcript changes the row too.
        fingerprint = _hash(
            repr((pages.design(), row, catalog.problem(index), row["episode_id"] in turns, reloads))
        )
        names = {"whole": catalog.page(index)}
        if (row["turns"] or 0) > MAX_TURNS_ON_PAGE and row["episode_id"] in turns:
            names = {"results": catalog.page(index), "transcript": f"transcripts/{catalog.pages[index]}.html"}
        for part, name in names.items():
            if folder.is_current(name, fingerprint):
                continue
            transcript = sorted(turns.rows(row["episode_id"]), key=lambda turn: turn["turn"] or 0)
            judged = evaluations.rows(row["episode_id"])
            nodes = tree.search_tree(judged)
            parents = {node.code: node.parent.code if node.parent else None for node in reversed(nodes)}
            standalone = stands_alone(row)
            problem_file = files.get("problem", "") if standalone else f"PATH/TO/{row['problem']}"
            page = pages.render(
                "episode.html",
                root="../",
                part=part,
                turns_at=f"../{names['transcript']}" if part == "results" else "",
                e=row,
                problem=catalog.problem(index),
                siblings=catalog.listing(problem_label=catalog.problem(index)),
                files=files,
                command=command(row, problem_file, files["kernel"]) if len(files) == 2 else None,
                standalone=standalone,
                turns=list(zip(transcript, calls_by_turn(transcript, parents), strict=True)),
                nodes=[] if part == "transcript" else nodes,
                diff=diff,
                live=reloads,
                **_verdicts(row, judged),
            )
            folder.write(name, page, fingerprint)


def _write_sources(folder: Folder, row: dict[str, Any], page_name: str) -> dict[str, str]:
    files = {}
    for kind, code in (("problem", row["reference_code"]), ("kernel", row["kernel_code"])):
        if code is not None:
            digest = _hash(code)
            files[kind] = name = f"code/{kind}_{digest[:12] if kind == 'problem' else page_name}.py"
            if not folder.is_current(name, digest):
                folder.write(name, code, digest)
    return files


def _verdicts(row: dict[str, Any], evaluations: list[dict[str, Any]]) -> dict[str, Any]:
    submitted = [each for each in evaluations if each["action"] == "submit"]
    profiled = [each["profile"] for each in evaluations if each["profile"]]
    return {
        "earlier": submitted[-1 - row["regrades"] : -1] if row["regrades"] else [],
        "profile": row["profile"] or (profiled[-1] if profiled else None),
    }


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]
