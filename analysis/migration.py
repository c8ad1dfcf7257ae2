"""Reads what formats 1 and 2 stored as format 3. No other module knows of them.

Nothing is converted on disk, so a read-only run opens too. A resume writes the manifest again, and adds lines
of format 3 to the journals. The constants here are what those releases did: they never follow today's code.
"""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from kernelsweep.agents.events import FORMAT_VERSION, Event, load_event, validate_event
from kernelsweep.agents.history import History
from kernelsweep.agents.outcome import UNFINISHED

if TYPE_CHECKING:
    import pyarrow as pa

_Json = dict[str, Any]

# Each release wrote one format and had one set of rules, of the same number.
_RULES_OF_RELEASE = {"0.1.0": 1, "0.2.0": 2}
# 0.2.0 kept every byte of the prompts of 0.1.0.
_PROMPTS = "2"


# Manifests

# The settings that format 2 added, as format 1 behaved.
_ADDED_TO_JUDGING = {
    "eval_mode": False,
    "forbidden": [],
    "passes": ["forward"],
    "hold_back": 0.0,
    "measure_energy": False,
    "confine_problem": False,
}
_ADDED_TO_VARIANT = _ADDED_TO_JUDGING | {
    "strategy": "agent",
    "submit": None,
    "max_episode_gpu_s": None,
    "system_template": None,
    "examples": [],
    "start_kernels": {},
}
_ADDED_TO_MODEL = {"agent": None, "variants": None}
_ADDED_TO_SELECTION: _Json = {"tags": {}, "workloads": [], "max_workloads": None}
_ADDED_TO_PROBLEM = {"format": "kernelbench", "tags": []}

# What both formats left to the release's defaults.
_DEFAULT_TOOLS = ["get_gpu_specs", "compile_kernel", "run_correctness"]
_PROFILING_TOOLS = [*_DEFAULT_TOOLS, "ert_roofline", "profile_kernel"]
_TOOL_SETS = {
    "none": [],
    "default": _DEFAULT_TOOLS,
    "profiling": _PROFILING_TOOLS,
    "all": [*_PROFILING_TOOLS, "static_check", "disassemble_kernel", "sanitize_kernel"],
}
_STRATEGY_OPTIONS: dict[str, _Json] = {
    "agent": {},
    "refine": {},
    "best_of_n": {"n": None},
    "beam": {"width": 2, "children": 2},
    "evolve": {"population": 8, "children": 4, "variety": 0.5},
}
_OUTSIDE_AGENT = {"timeout_s": 1800.0}

# An audit's file was named by these in this order, and then by those of the second list that were changed.
_AUDIT_SETTINGS = (
    *("backend", "precision", "trials", "atol", "rtol", "tf32", "compile_baseline", "require_custom_kernel"),
    *("review_speedup", "profile_submission", "timing_budget_s", "timeout_s", "build_timeout_s"),
    *("memory_limit_gb", "cpu_threads", "stock_build", "seed"),
)
_AUDIT_SETTINGS_IF_CHANGED = ("eval_mode", "forbidden", "passes")


def migrate_manifest(manifest: _Json) -> _Json:
    """Raises KeyError, TypeError or AttributeError for one that is damaged."""
    if manifest["format_version"] >= 3:
        return manifest
    config = manifest["config"]
    variants = {name: _variant(_ADDED_TO_VARIANT | each) for name, each in config["variants"].items()}
    sections = {
        "models": {name: _model(_ADDED_TO_MODEL | each) for name, each in config["models"].items()},
        "variants": variants,
        "problems": _ADDED_TO_SELECTION | config["problems"],
    }
    return manifest | {
        "format_version": 3,
        "redos": manifest.get("redos", {}),
        "audit_keys": {name: _audit_key(variant) for name, variant in variants.items()},
        "config": config | sections,
        "problems": [_ADDED_TO_PROBLEM | each for each in manifest["problems"]],
    }


def _named(choice: str | _Json) -> _Json:
    return {"name": choice} if isinstance(choice, str) else choice


def _model(model: _Json) -> _Json:
    if model["agent"] is None:
        return model
    agent = model["agent"].strip().lower() if isinstance(model["agent"], str) else model["agent"]
    return model | {"agent": _OUTSIDE_AGENT | _named(agent)}


def _variant(variant: _Json) -> _Json:
    strategy, submit = _named(variant["strategy"]), variant["submit"]
    name = strategy["name"].strip().lower()
    if name in _STRATEGY_OPTIONS:
        submit = submit or ("last" if name == "agent" else "best")
    tools = [tool for each in variant["tools"] for tool in _TOOL_SETS.get(each, [each])]
    optimises = name != "agent" or submit == "best" or "measure_kernel" in tools or variant["start_kernels"]
    templates = {
        key: _template(variant[key], bool(optimises))
        for key in ("prompt_template", "system_template")
        if variant[key] is not None
    }
    strategy = _STRATEGY_OPTIONS.get(name, {}) | strategy | {"name": name}
    return variant | templates | {"strategy": strategy, "submit": submit, "tools": tools}


def _template(text: str, optimises: bool) -> str:
    """A user's copy of a packaged template may use names that are gone."""
    text = re.sub(
        r"""\{%-?\s*include\s+["']example_.*?%\}""", lambda _: r'{{ examples | join("\n\n") }}', text
    )
    text = re.sub(r"""(include\s+["'])optimise\.md""", r"\1system.md", text)
    return text.replace("limits.optimises", str(optimises))


def _audit_key(variant: _Json) -> str:
    changed = [name for name in _AUDIT_SETTINGS_IF_CHANGED if variant[name] != _ADDED_TO_JUDGING[name]]
    values = variant | {"stock_build": None}
    return json.dumps([[name, values[name]] for name in (*_AUDIT_SETTINGS, *changed)])


# Journals

_CURRENT_LINE = b'{"format_version":%d,' % FORMAT_VERSION


def load_line(line: bytes, history: History) -> list[Event]:
    """The events that a journal's line stands for, after those in `history`. Raises ValueError."""
    if line.startswith(_CURRENT_LINE):  # spares parsing it twice
        return [load_event(line)]
    data = from_json(line)
    try:
        migrated = [data] if "format_version" in data else _events(data, history)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not an event: {error!r}") from None
    return [validate_event(each) for each in migrated]


def _events(event: _Json, history: History) -> list[_Json]:
    """Format 1 had one conversation and no keys, so its keys are read off the order of the lines."""
    match event["type"]:
        case "started":
            event["prompts_version"] = _PROMPTS
        case "reply":
            event["prompts_version"] = _PROMPTS
            event.setdefault("follows", event["turn"] - 1)
        case "trimmed":
            event.setdefault("before_turn", history.last_turn + 1)
        case "tool_result" | "evaluated":
            _migrate_evaluation(event, rules=2 if "id" in event else 1)
            if "id" not in event:
                event |= _step_keys(event, history)
        case "imported":
            _migrate_verdict(event.get("verdict"), rules=None)
        case "regraded":
            event["rules_version"] = _RULES_OF_RELEASE.get(event["version"], 2)
            event["settings"] = _ADDED_TO_JUDGING | event["settings"]
            _migrate_evaluation(event, event["rules_version"])
        case "finished":
            event["rules_version"] = 2 if "judged_in" in event else 1
            _migrate_evaluation(event, event["rules_version"])
            if "judged_in" not in event and event.get("evaluation") and event.get("kernel_code"):
                return _ending(event, history)
    return [event]


def _step_keys(result: _Json, history: History) -> _Json:
    turn = history.turns.get(result["turn"])
    place = len(turn.steps if turn else history.steps) + 1
    earlier = (step.id for step in reversed(history.steps.values()) if step.kernel_code and step.evaluation)
    parent_id = next(earlier, None) if result.get("kernel_code") else None
    return {"id": f"{result['turn']}.{place}", "parent_id": parent_id}


def _ending(finished: _Json, history: History) -> list[_Json]:
    """Format 1 held the verdict itself: a copy of the last tool result's, or at a limit the only one."""
    steps = [step for step in history.steps.values() if step.evaluation]
    if finished["stop_reason"] in ("submitted", "bad_problem"):
        last = steps[-1].evaluation if steps else None
        copied = last and last.verdict and last.action == finished["evaluation"]["action"]
        return [finished | {"judged_in": steps[-1].id if copied else None}]
    parents = (step.id for step in reversed(steps) if step.kernel_code == finished["kernel_code"])
    final = {"type": "evaluated", "id": "final", "parent_id": next(parents, None), "origin": "limit"}
    final |= {name: finished[name] for name in ("at", "elapsed_s", "kernel_code", "evaluation")}
    return [final, finished | {"judged_in": "final"}]


def _migrate_evaluation(event: _Json, rules: int) -> None:
    _migrate_verdict((event.get("evaluation") or {}).get("verdict"), rules)


def _migrate_verdict(verdict: _Json | None, rules: int | None) -> None:
    if verdict is None:
        return
    verdict["rules_version"] = rules
    verdict.setdefault("source_correct", verdict.get("kernelbench_correct"))
    if not verdict.get("cause"):
        rejecting = [flag["name"] for flag in verdict.get("flag_details", ()) if flag["severity"] == "reject"]
        verdict["cause"] = guess_cause(verdict["status"], verdict.get("error"), rejecting)


# Tables


def part_sources(metadata: dict[bytes, bytes]) -> _Json:
    """From the ledger in a part of `episodes`. A stamp began with the journal's size, plus 2**48 a redo."""
    ledger = json.loads(metadata[b"kernelsweep.ledger"])
    details = (key.split("/") for key in ledger["checksums"])
    return {
        "planned": ledger["planned"],
        "journal_sizes": [int(stamp.split()[0]) % 2**48 for stamp in ledger["stamps"]],
        "detail_parts": [(table, int(number)) for table, number in details],
    }


def implied_columns(episodes: "pa.Table") -> dict[str, "pa.ChunkedArray"]:
    """What went without saying before these columns existed. Each fills only the nulls of its column."""
    import pyarrow as pa  # slow to import, and reading a journal does not need it
    import pyarrow.compute as pc

    imported = episodes["imported"]
    releases = pc.index_in(episodes["kernelsweep_version"], pa.array(_RULES_OF_RELEASE))
    rules = pa.array(_RULES_OF_RELEASE.values()).take(releases)
    unfinished = pc.is_in(episodes["status"], pa.array(UNFINISHED))
    unjudged = pc.or_(unfinished, pc.and_(imported, pc.equal(episodes["regrades"], 0)))
    prompted = pc.and_(releases.is_valid(), pc.greater(episodes["turns"], 0))
    return {
        "strategy": pc.if_else(imported, None, "agent"),
        "submit": pc.if_else(imported, None, "last"),
        "problem_format": pc.if_else(episodes["problem_digest"].is_valid(), "kernelbench", None),
        "source_correct": episodes["kernelbench_correct"],
        "rules_version": pc.if_else(unjudged, None, rules),
        "prompts_version": pc.if_else(prompted, _PROMPTS, None),
    }


# Causes. The judge states its own in the same words, so these patterns need not follow its messages.

_OTHER = "other"
_OUT_OF_MEMORY = ("out of memory", r"out of memory|MemoryError|bad_alloc|memory limit|more host memory")
_ILLEGAL_ACCESS = ("illegal memory access", r"illegal (memory )?a(ccess|ddress)|misaligned address")
_EXCEPTION = ("raised an exception", r"\b[A-Z]\w*(Error|Exception)\b")

# For each status, the first pattern that its error holds decides.
_PATTERNS = {
    "compile_error": [
        ("no ModelNew", r"(no|not|missing)\b.{0,40}\bModelNew"),
        ("Python syntax", r"SyntaxError|IndentationError|TabError"),
        ("missing header or module", r"fatal error: .*No such file|ModuleNotFoundError"),
        ("link error", r"undefined (symbol|reference)|multiple definition"),
        ("undeclared name", r"was not declared|is undefined|has no member|not a member|does not name a type"),
        ("type mismatch", r"no (matching|instance of|suitable|match for)|cannot convert|incompatible with"),
        ("C++ or CUDA syntax", r"error: expected"),
        ("other compiler error", r"\berror: "),
        _EXCEPTION,
    ],
    "incorrect": [
        ("wrong shape or type", r"should be .*, but is|but the submission returned"),
        ("NaN or infinity", r"\bgot -?(nan|inf)\b"),
        ("wrong on altered inputs", r"on inputs of shape [\d\[\], ]*\] \w.*is wrong at"),
        ("wrong values", r"is wrong at|[Mm]ismatch|differ"),
        _EXCEPTION,
    ],
    "crashed": [
        _ILLEGAL_ACCESS,
        _OUT_OF_MEMORY,
        ("segmentation fault", r"SIGSEGV|SIGBUS|[Ss]egmentation"),
        ("aborted", r"SIGABRT|device-side assert"),
        _EXCEPTION,
    ],
    "timeout": [("build", r"\b([Bb]uild|[Cc]ompil|[Ii]mport)"), ("run", r"")],
}
_COMPILED = {
    status: [(name, re.compile(pattern)) for name, pattern in patterns]
    for status, patterns in _PATTERNS.items()
}
_SEARCHED_CHARS = 2000


def guess_cause(status: str, error: str | None, rejecting_flags: Sequence[str] = ()) -> str | None:
    """From an error's wording, for a verdict that states no cause: format 1's, or another tool's."""
    if status == "correct":
        return None
    if status == "rejected":
        return ", ".join(sorted(set(rejecting_flags))) or _OTHER
    text = (error or "").strip()[:_SEARCHED_CHARS]
    if status in _COMPILED:
        return next((name for name, pattern in _COMPILED[status] if text and pattern.search(text)), _OTHER)
    return text.partition("\n")[0][:200] or _OTHER
