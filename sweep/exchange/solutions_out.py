"""Submissions as the solution files of their problems' own harnesses."""

import json
from collections.abc import Iterable
from pathlib import Path

from kernelsweep.problems.record import Problem
from kernelsweep.problems.solutions import files_of, is_compiled, spec_of
from kernelsweep.sweep.exchange.naming import file_name, new_folder
from kernelsweep.sweep.exchange.stored import StoredEpisode

# What each harness looks for. The two that take a JSON record are not here.
_MODULE_NAMES = {"gpu_mode": "submission.py", "kernelbench_com": "solution.py"}
_SOL_LANGUAGES = {"triton": "triton", "gluon": "triton", "cute": "cute_dsl"}
_FLASHINFER_LANGUAGES = {"triton": "triton", "gluon": "triton", "tilelang": "tilelang"}


def write_solutions(episodes: Iterable[StoredEpisode], folder: Path) -> int:
    """In MODEL_VARIANT/PROBLEM/sample_N/, which `import` reads again."""
    folder.mkdir()
    homes: dict[tuple[str, str], Path] = {}
    written = 0
    for episode in episodes:
        planned, code = episode.planned, episode.outcome.kernel_code
        if code is None:
            continue
        if (key := (planned.model, planned.variant)) not in homes:
            homes[key] = new_folder(folder, "_".join(map(file_name, key)))
        parent = homes[key].joinpath(*map(file_name, planned.problem.name.split("/")))
        parent.mkdir(parents=True, exist_ok=True)
        name, text = _solution_file(episode, code)
        (new_folder(parent, f"sample_{planned.sample}") / name).write_bytes(text.encode())
        written += 1
    return written


def _solution_file(episode: StoredEpisode, code: str) -> tuple[str, str]:
    problem = episode.planned.problem
    if problem.format in ("sol_execbench", "flashinfer_bench"):
        return "solution.json", json.dumps(_record(episode, problem, code), indent=2) + "\n"
    (path, text), *others = files_of(code).items()
    if problem.format == "robust_kbench" and is_compiled(path) and not others:
        return problem.entry_points[0] + Path(path).suffix, text
    return _MODULE_NAMES.get(problem.format, "kernel.py"), code


def _record(episode: StoredEpisode, problem: Problem, code: str) -> dict[str, object]:
    planned = episode.planned
    spec = spec_of(code, inputs=len(problem.workloads[0].details["inputs"]))
    entry, backend = spec.entry_file, planned.settings.backend
    if problem.format == "sol_execbench":
        language = "cuda_cpp" if is_compiled(entry) else _SOL_LANGUAGES.get(backend, "pytorch")
        own: dict[str, object] = {"languages": spec.languages or [language], "target_hardware": ["LOCAL"]}
    else:
        native = "cpp" if backend == "cpp" else "cuda"
        language = native if is_compiled(entry) else _FLASHINFER_LANGUAGES.get(backend, "python")
        device = episode.outcome.verdict and episode.outcome.verdict.device
        own = {"language": spec.language or language, "target_hardware": [device or "any"]}
    bound = {"binding": spec.bound_with} if is_compiled(entry) else {}
    return {
        "name": f"{file_name(planned.model)}_{planned.episode_id}",
        "definition": problem.name.rpartition("/")[2],
        "author": planned.model,
        "spec": spec.model_dump(exclude_none=True, exclude={"language", "languages"}) | own | bound,
        "sources": [{"path": path, "content": text} for path, text in files_of(code).items()],
    }
