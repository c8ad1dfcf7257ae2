import asyncio
import json
import os

from mcp import Client, StdioServerParameters

from tests.service.kernels import BROKEN, PROBLEM, QUICK, SNOOPING, SNOOPING_VERDICT, status_and_flags
from tests.service.server import flags
from tests.sweep.harness import COMMAND


def test_the_official_client_drives_a_whole_episode(tmp_path):
    (tmp_path / "product.py").write_text(PROBLEM)
    (tmp_path / "kernel.py").write_text(SNOOPING)
    words = [*COMMAND[1:], "mcp", str(tmp_path / "product.py"), *flags(QUICK), "--seed=5"]
    calls = [
        ("get_task", {}),
        ("run_correctness", {}),
        ("no_such_tool", {}),
        ("compile_kernel", {"kernel_code": BROKEN}),
        ("compile_kernel", {"kernel_code": str(tmp_path / "kernel.py")}),
        ("run_correctness", {"kernel_code": SNOOPING}),
        ("submit_kernel", {}),
    ]

    async def episode():
        async with Client(
            StdioServerParameters(command=COMMAND[0], args=words, env=dict(os.environ))
        ) as client:
            names = {tool.name for tool in (await client.list_tools()).tools}
            return names, [await client.call_tool(*call) for call in calls]

    names, results = asyncio.run(episode())
    task, no_code, unknown, broken, path, checked, submitted = (result.content[0].text for result in results)
    assert {"measure_kernel", "profile_kernel"} < names and "sanitize_kernel" not in names
    assert [result.is_error for result in results] == [False, True, True, False, False, False, False]
    assert "a * b + 1" in task and "Problem: product" in task
    assert "kernel_code is needed" in no_code and "no tool named" in unknown
    assert "compile_error" in broken and "compile_error" in path and "Passed" in checked
    verdict = results[-1].structured_content
    assert status_and_flags(verdict) == SNOOPING_VERDICT and verdict == json.loads(submitted)
    assert verdict["speedup"] > 0 and "seed" not in verdict
