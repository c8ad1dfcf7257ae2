"""Opt-in: an episode with a real model behind an OpenAI-compatible server, such as llama.cpp's.

    KERNELSWEEP_TEST_API_BASE=http://127.0.0.1:8080/v1 pytest tests/agents/test_local_model.py

A small model cannot write a kernel, so this tests the plumbing and not the verdict.
"""

import asyncio
import os

import pytest

from kernelsweep.agents.events import Reply, ToolResult
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.models import create_model, probe
from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.discovery import read_problem
from tests.agents.episodes import journaled

API_BASE = os.environ.get("KERNELSWEEP_TEST_API_BASE")


@pytest.mark.skipif(not API_BASE, reason="set KERNELSWEEP_TEST_API_BASE to a real model's endpoint")
def test_a_real_model_calls_tools_and_its_episode_resumes():
    name = os.environ.get("KERNELSWEEP_TEST_MODEL", "openai/local")
    # A small model would rather chat, so it is made to call tools, and gets a short task.
    params = {"tool_choice": "required"}
    settings = ModelSettings(id=name, api_base=API_BASE, temperature=0, max_tokens=64, params=params)
    assert asyncio.run(probe(settings)) is None
    problem = read_problem("builtin/level1/1_swiglu.py", "cpu")
    with LocalWorkers() as workers:
        evaluator = workers.evaluator(problem, EvalSettings(backend="cpp", compile_baseline=False))
        audit = asyncio.run(evaluator.call("audit")).audit
        task = (
            "Which device will run {{ problem.name }}? Use the get_gpu_specs function. "
            "Reply only with a <tool_call>, no code."
        )
        rules = {"audit": audit, "max_turns": 2, "tools": ["get_gpu_specs"], "prompt_template": task}
        outcome, events = asyncio.run(journaled(create_model(settings), evaluator, **rules))
        resumed, again = asyncio.run(journaled(create_model(settings), evaluator, past=events[:2], **rules))
    print(*events, sep="\n")
    assert outcome.finished, outcome.error
    assert resumed.finished, resumed.error
    replies = [event for event in events if isinstance(event, Reply)]
    assert all(reply.tokens_in > 100 and reply.tokens_out > 0 for reply in replies)
    assert any(isinstance(event, ToolResult) and event.call_id and event.ok for event in events)
    assert sum(isinstance(event, Reply) and event.turn == 1 for event in again) == 1
