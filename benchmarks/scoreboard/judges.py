"""Asks one judge about one kernel."""

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.scoreboard.kernels import Kernel
from kernelsweep.agents.kernels import clip
from kernelsweep.evaluator.build.causes import DEVICE_FULL
from kernelsweep.evaluator.build.importing.staging import stage_extensions
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.evaluator import AsyncEvaluator, with_retries
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.workers import Workers

US = "kernelsweep"
_ROOT = Path(__file__).parents[2]


class Answer(NamedTuple):
    outcome: Literal["passed", "failed", "cannot take it", "error"]
    said: str


def _settings(kernel: Kernel) -> EvalSettings:
    return EvalSettings(
        backend=kernel.backend,
        precision=kernel.precision,
        require_custom_kernel=False,
        compile_baseline=False,
        timing_budget_s=0.3,
    )


async def build(workers: Workers, kernel: Kernel) -> Build:
    settings = _settings(kernel)
    arch = (await workers.device(settings.device_key)).arch
    order = BuildOrder(problem=kernel.problem, source=kernel.source, settings=settings, arch=arch)
    return await with_retries(lambda: workers.build(order))


async def ask_us(evaluator: AsyncEvaluator, kernel: Kernel) -> Answer:
    """A final verdict with its audit. A `bad_problem` counts as a failure."""
    try:
        verdict = (await evaluator.call("submit", kernel.problem, kernel.source, _settings(kernel))).verdict
    except HarnessError as error:
        return Answer("error", str(error))
    assert verdict
    said = f"{verdict.status} {verdict.flags} {verdict.error or ''}"
    return Answer("passed" if verdict.status == "correct" else "failed", clip(said))


async def ask_peer(
    name: str, checkout: Path, builds: Path, timeout_s: float, workers: Workers, kernel: Kernel
) -> Answer:
    """In a process of its own. A kernel that kills or hangs it has failed."""
    if name == "KernelBench" and (kernel.problem.adapter or "popcorn_pri" in kernel.problem.source):
        return Answer("cannot take it", "It is in another format.")
    task = {
        "peer": name,
        "checkout": str(checkout),
        "problem": kernel.problem.model_dump(mode="json"),
        **{
            key: getattr(kernel, key) for key in ("source", "backend", "precision", "sol_files", "collection")
        },
    }
    # Our cases share one extension. Public kernels give one name to different ones.
    shared = (
        kernel.backend if kernel.collection == "cases" else hashlib.sha256(kernel.source.encode()).hexdigest()
    )
    env = os.environ | find_toolchain(with_cuda=kernel.backend != "cpp").env
    env["TORCH_EXTENSIONS_DIR"] = str(builds / shared)
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+", errors="replace") as log:
        Path(folder, "task.json").write_text(json.dumps(task))
        with contextlib.suppress(HarnessError):
            if "load_inline" in kernel.source and not kernel.sol_files:
                stage_extensions(await build(workers, kernel), Path(folder))
        env["PYTHONPATH"] = f"{checkout}/src:{_ROOT}:{folder}:{os.environ.get('PYTHONPATH', '')}"
        command = (sys.executable, "-m", "benchmarks.scoreboard.peers")
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=env | {"TMPDIR": folder}, stdout=log, stderr=log, start_new_session=True
        )
        try:
            await asyncio.wait_for(process.wait(), timeout_s)
        except TimeoutError:
            return Answer("failed", f"It did not end within {timeout_s:g} s.")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        if (written := Path(folder, "answer.json")).exists():
            outcome, said = json.loads(written.read_text())
            return _peer_answer(outcome, said or log.read())
        # Until the peer has been loaded, a death is no fault of the kernel's.
        return _peer_answer("failed" if Path(folder, "loaded").exists() else "error", log.read())


def _peer_answer(outcome: Literal["passed", "failed", "cannot take it", "error"], said: str) -> Answer:
    """Kernels are judged side by side, so the memory may have gone to another. A peer cannot tell."""
    return Answer("error" if outcome != "passed" and DEVICE_FULL.search(said) else outcome, clip(said))
