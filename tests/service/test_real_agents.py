"""The agents' own programs, against a scripted model. Each is confined, with no network but the gateway."""

import json
import shutil

import pytest

from kernelsweep.agents.events import Reply, Saved, ToolResult
from tests.agents.episodes import GOOD, WRONG, play
from tests.agents.provider import call, playback
from tests.service.agents import needs_namespaces

pytestmark = needs_namespaces
WRITE_AND_CHECK = f"cat > kernel.py <<'END'\n{WRONG}END\nkernel-tool run_correctness kernel.py"


def scripted(shell, by_mcp):
    """A wrong kernel is checked in the shell, and a right one submitted by MCP if the agent has that."""
    in_shell = shell(f"cat > kernel.py <<'END'\n{GOOD}END\nkernel-tool submit_kernel kernel.py")
    return playback([shell(WRITE_AND_CHECK), call(by_mcp, kernel_code=GOOD) if by_mcp else in_shell])


AGENTS = {
    "mini-swe-agent": ("mini", scripted(lambda text: call("bash", command=text), None)),
    "codex": (
        "codex",
        scripted(lambda text: call("exec_command", cmd=text), "mcp__kernelsweep__submit_kernel"),
    ),
    "opencode": (
        "opencode",
        scripted(lambda text: call("bash", command=text, description="Check"), "kernelsweep_submit_kernel"),
    ),
}


@pytest.mark.parametrize("agent", AGENTS)
def test_it_finishes_an_episode(agent):
    program, script = AGENTS[agent]
    if not shutil.which(program):
        pytest.skip(f"{agent} is not on the PATH")
    played = play(script, {"agent": agent, "input_price": 1e4, "output_price": 0}, max_turns=3)
    outcome = played.outcome
    assert (outcome.status, outcome.stop_reason, outcome.agent) == ("correct", "submitted", agent), (
        played.events
    )
    assert (outcome.turns, outcome.tokens_in, outcome.cost_usd, outcome.restarts) == (2, 200, 2, 0)
    assert [made[:2] for made in played.evaluator.calls] == [("check", WRONG), ("submit", GOOD)]
    assert "7_double" in json.dumps(played.requests[0].messages)
    assert "Failed: incorrect" in played.of(ToolResult)[0].output
    assert [reply.follows for reply in played.of(Reply)] == [0, 1]


@pytest.mark.skipif(not shutil.which("codex"), reason="codex is not on the PATH")
def test_codex_with_a_model_that_it_knows_patches_files_and_searches_for_tools():
    added = "".join(f"+{line}\n" for line in GOOD.splitlines())
    replies = [
        call("apply_patch", input=f"*** Begin Patch\n*** Add File: k.py\n{added}*** End Patch"),
        call("tool_search", query="submit kernel"),
        call("mcp__kernelsweep__submit_kernel", kernel_code=GOOD),
    ]
    played = play(playback(replies), {"agent": "codex", "id": "openai/served/gpt-5.5"}, max_turns=3)
    assert played.outcome.status == "correct", played.of(ToolResult)
    assert "k.py" in played.of(Saved)[-1].files
    assert "mcp__kernelsweep__submit_kernel" in json.dumps(played.requests[-1].body["tools"])
