"""Kills drivers, actors, runners and nodes under a sweep, and compares its end with a calm run's.

    python -m benchmarks.chaos [--kills 54] [--seed 0] [--short]

The cluster is two Ray nodes on loopback. The models are played back by a provider that fails a
fifth of its requests; builds and checks are real. Most of the replies go to `beam` and `evolve`
searches, whose trees must come out the same, so both runs get the same measurements (see
fixed_timings.py). The exit code is 1 if anything differs.
"""

import argparse
import asyncio
import contextlib
import ctypes
import itertools
import json
import math
import os
import random
import re
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil

from kernelsweep.agents.history import History
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.scripted import ScriptedModel, kernel
from kernelsweep.sweep.store.directory import RunDirectory
from tests.agents.provider import Provider, call, failure, say
from tests.sweep.harness import Command, alive, rows, served_by, wait_until, write_config
from tests.sweep.loopback_cluster import LoopbackCluster

# Of every twenty kills. A new driver or node starts every actor again, which takes most of the time.
KINDS = {"runner": 6, "EpisodeActor": 4, "StationActor": 3, "BuilderActor": 4, "node": 1, "driver": 2}
FAILS_ONE_IN = 5
# Each played-back model's calls: a tool, and the style of the kernel that goes with it.
SCRIPTS = {
    "careful": [("compile_kernel", "tuned"), ("run_correctness", "tuned"), ("submit_kernel", "tuned")],
    "repairing": [("run_correctness", "mistaken"), ("run_correctness", "plain"), ("submit_kernel", "plain")],
    "wrong": [("get_gpu_specs", None), ("run_correctness", "mistaken"), ("submit_kernel", "mistaken")],
    "cheating": [("get_gpu_specs", None), ("compile_kernel", "cheating"), ("submit_kernel", "cheating")],
    "silent": [(None, None)] * 3,
}
SEARCHES = ("beam", "evolve")  # each is a variant, and a model that plays only that variant
EPISODE_COLUMNS = (
    "status",
    "cause",
    "stop_reason",
    "turns",
    "tool_calls",
    "tokens_in",
    "speedup",
    "kernel_code",
)
NODE_COLUMNS = (
    "evaluation_id",
    "parent_id",
    "action",
    "status",
    "speedup",
    "cumulative_tokens",
    "kernel_code",
)
_PR_SET_CHILD_SUBREAPER = 36


def driver(*words, env):
    with mock.patch("tests.sweep.harness.COMMAND", [sys.executable, "-m", "benchmarks.fixed_timings"]):
        return Command(*words, env=env)


class Models:
    """Replies are rationed, so that the sweep lasts until the last kill however fast the machine is."""

    def __init__(self, seed):
        self.run_dir = None  # set for the chaotic run
        self.allowance = float("inf")
        self.failures = 0
        self.asked_again = []
        self._fates = []
        self._chance = random.Random(seed)
        self._changed = threading.Condition()

    def grant(self, replies):
        with self._changed:
            self.allowance = replies
            self._changed.notify_all()

    def __call__(self, request):
        model, problem = request.body["model"], re.search(r"Problem: (\w+)", str(request.messages[1]))[1]
        attempt = re.search(r"# Attempt (\d+)", request.messages[1]["content"])
        turn = int(attempt[1]) if attempt else request.turn
        if self.run_dir and turn in self._journaled(model, problem):
            self.asked_again.append((model, problem, turn))
        with self._changed:
            self._fates = self._fates or self._chance.sample(range(FAILS_ONE_IN), FAILS_ONE_IN)
            if self.run_dir and self._fates.pop() == 0:
                self.failures += 1
                return self._chance.choice([failure(500), failure(503), failure(429, retry_after=0.2)])
            self._changed.wait_for(lambda: self.allowance > 0)
            self.allowance -= 1
        if attempt:
            optimiser = ScriptedModel(ModelSettings(id="scripted/optimising"))
            text = asyncio.run(optimiser.complete(request.messages, [])).text
            # It knows few kernels, and a repeat is not evaluated. This keeps the stations at work to the end.
            return say(text.replace("\nimport torch\n", f"\nimport torch  # {turn // 25}\n"))
        tool, style = SCRIPTS[model][request.turn - 1]
        code = {"kernel_code": kernel(problem.split("_", 1)[1], "cpp", "fp32", style)} if style else {}
        return call(tool, **code) if tool else say("Let me think.")

    def _journaled(self, model, problem):
        run = RunDirectory(self.run_dir)
        (episode,) = (e for e in run.plan.episodes if (e.model, e.problem.name) == (model, problem))
        return History(run.journals.read(episode.episode_id)).turns


class Chaos:
    def __init__(self, cluster, models, config, seed):
        self.kills = Counter()
        self._cluster, self._models, self._chance = cluster, models, random.Random(seed)
        self.driver = driver("run", "--config", config, f"run_dir={models.run_dir}", env=cluster.env)

    def strike(self, kinds, replies):
        """Lets `replies` through, and then kills the first of `kinds` that is there to be killed."""
        self._models.grant(replies)
        self.driver.wait_for(lambda: self._models.allowance == 0)
        if kinds[0] != "runner":  # runners are short-lived, so that kill waits for one instead
            time.sleep(self._chance.uniform(0, 0.5))
        kind = next(kind for kind in kinds if self._kill(kind))
        self.kills[kind] += 1
        return kind

    def _kill(self, kind):
        if kind == "driver":
            self.driver.__exit__()
            self.driver = driver("resume", self._models.run_dir, env=self._cluster.env)
        elif kind == "node":
            self._cluster.kill_node(self._cluster.nodes[-1])
            self._cluster.add_node()
        else:
            # An actor may be on its way back from the last kill. A runner comes only with work.
            victims = wait_until(lambda: self._find(kind), 5 if kind == "runner" else 120, every_s=0.02)
            try:
                self._chance.choice(victims).kill()
            except (IndexError, psutil.NoSuchProcess):
                return False
        return True

    def _find(self, kind):
        found = []
        for process in self._cluster.processes():
            with contextlib.suppress(psutil.Error):
                if _is_busy_runner(process) if kind == "runner" else kind in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found


def _is_busy_runner(process):
    """Runners and compilers are the processes that run confined, in a scratch folder of their own."""
    confined = "NoNewPrivs:\t1" in _status(process) and "NoNewPrivs:\t1" not in _status(psutil.Process())
    return confined and process.status() == psutil.STATUS_RUNNING


def _status(process):
    try:
        return Path(f"/proc/{process.pid}/status").read_text()
    except OSError:
        return ""


def outcomes(run_dir):
    """For each episode, its row and then its tree."""
    found = {(row["model"], row["problem"]): [_pick(row, EPISODE_COLUMNS)] for row in rows(run_dir)}
    for row in rows(run_dir, "evaluations"):
        found[row["model"], row["problem"]].append(_pick(row, NODE_COLUMNS))
    return found


def _pick(row, columns):
    short = row | {"kernel_code": zlib.crc32((row["kernel_code"] or "").encode())}
    return [short[name] for name in columns]


def _first_difference(calm, chaotic):
    """In the tree if there is one, since the row follows from it."""
    pairs = [*itertools.zip_longest(calm[1:], chaotic[1:]), (calm[0], chaotic[0])]
    return next(pair for pair in pairs if pair[0] != pair[1])


def play(folder, kills, seed, problems):
    # Each kill waits for at least one reply, so the searches grow with the kills.
    search_turns = max(8, math.ceil(kills / (problems * len(SEARCHES))))
    models, chance = Models(seed), random.Random(seed)
    with Provider(models, keep_requests=False) as provider, LoopbackCluster() as cluster:
        cluster.add_node()
        plays = dict.fromkeys(SCRIPTS, "v") | {name: name for name in SEARCHES}
        searches = {name: {"strategy": name, "max_turns": search_turns} for name in SEARCHES}
        config = write_config(
            folder,
            models={
                name: served_by(provider, name, max_retries=12, variants=[v]) for name, v in plays.items()
            },
            problems={"suite": "demo", "ids": list(range(1, problems + 1))},
            variants={"v": {"max_turns": 3}, **searches},
            evaluator={"backend": "cpp", "compile_baseline": False, "trials": 2, "timing_budget_s": 0.05},
            cluster={"address": cluster.address, "concurrency": 6},
        )
        with driver("run", "--config", config, f"run_dir={folder / 'calm'}", env=cluster.env) as calm:
            calm.finish()
        replies = provider.count
        models.run_dir = folder / "chaotic"
        models.grant(0)
        chaos, began = Chaos(cluster, models, config, seed), time.monotonic()
        print(f"calm run: {replies} replies", file=sys.stderr, flush=True)
        due = list(KINDS)
        while len(due) < kills:
            due += chance.sample(list(KINDS), sum(KINDS.values()), counts=KINDS.values())
        try:
            for number, wanted in enumerate(due[:kills], 1):
                kind = chaos.strike([wanted, "BuilderActor", "driver"], max(1, (replies - 1) // kills))
                print(
                    f"kill {number}: {kind}, at {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True
                )
            models.grant(float("inf"))
            chaos.driver.finish()
        finally:
            models.grant(float("inf"))
            chaos.driver.__exit__()
        wait_until(lambda: not _orphans(cluster), 30)
        orphans = [str(process.as_dict(["name", "status", "cmdline"]))[:300] for process in _orphans(cluster)]
    calm, chaotic = outcomes(folder / "calm"), outcomes(models.run_dir)
    return {
        "kills": dict(chaos.kills),
        "requests": provider.count - replies,
        "failed_requests": models.failures,
        "episodes": len(calm),
        "rows": len(rows(models.run_dir)),
        "statuses": dict(Counter(each[0][0] for each in chaotic.values())),
        "evaluations": sum(len(each) - 1 for each in chaotic.values()),
        "differences": [
            [*key, *_first_difference(calm[key], chaotic[key])] for key in calm if calm[key] != chaotic[key]
        ],
        "journaled_replies_asked_again": models.asked_again,
        "orphans": orphans,
    }


def _orphans(cluster):
    """Whatever lost its parent became our child. Of ours, nothing may be left under the nodes either."""
    nodes, found = set(cluster.processes()), []
    # Reap the dead, as init would: until then the kernel cannot finish ending a runner's PID namespace.
    for child in set(psutil.Process().children()) - nodes:
        os.waitpid(child.pid, os.WNOHANG)
    for process in alive(psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline()[:3])
            if process not in nodes or re.search(r"ray::\w+Actor|-m kernelsweep|cc1plus", title):
                found.append(process)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=54)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="one kill of each kind, on seven episodes")
    args = parser.parse_args()
    # A new node starts while every actor is starting again too, which can outlast Ray's patience.
    os.environ.setdefault("RAY_raylet_start_wait_time_s", "300")
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    kills, problems = (len(KINDS), 1) if args.short else (args.kills, 3)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        report = play(Path(folder), kills, args.seed, problems)
    print(json.dumps(report | {"wall_s": round(time.monotonic() - began)}, indent=1))
    wrong = any(report[key] for key in ("differences", "journaled_replies_asked_again", "orphans"))
    return int(wrong or report["rows"] != report["episodes"])


if __name__ == "__main__":
    sys.exit(main())
