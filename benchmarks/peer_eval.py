"""Times one piece of the peer's work in this process, imports apart, and prints it as JSON.

Reads its task as JSON from standard input. The peer is KernelBench, or for `cpp` torch's own `load_inline`.
"""

import builtins
import json
import os
import sys
import time
from typing import Any


def stock_load_inline(task: dict[str, Any]) -> dict[str, Any]:
    import torch.utils.cpp_extension  # noqa: F401

    start = time.perf_counter()
    exec(task["source"], {})
    return {"seconds": time.perf_counter() - start, "outcome": "built"}


def kernelbench(task: dict[str, Any]) -> dict[str, Any]:
    # KernelBench imports litellm, which would otherwise download its price list.
    os.environ.update(
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        LITELLM_MODE="PRODUCTION",
    )
    sys.path.insert(0, os.path.join(task["checkout"], "src"))
    import torch
    import torch.utils.cpp_extension
    from kernelbench.eval import eval_kernel_against_ref

    from kernelsweep.problems.loader import load_problem
    from kernelsweep.problems.record import Problem

    # The MoE problem expects PopcornBench's helpers, which KernelBench does not have.
    helpers = load_problem(Problem(name="peer", source=task["problem"])).namespace.get("popcorn_pri")
    vars(builtins)["popcorn_pri"] = helpers
    torch.zeros(1, device="cuda")
    start = time.perf_counter()
    result = eval_kernel_against_ref(
        task["problem"],
        task["source"],
        num_correct_trials=5,
        num_perf_trials=100,
        measure_performance=task["timed"],
        backend=task["backend"],
    )
    seconds = time.perf_counter() - start
    if result is None or not result.compiled:
        raise SystemExit(f"KernelBench did not build the kernel: {result}")
    return {"seconds": seconds, "outcome": "correct" if result.correctness else "failed"}


if __name__ == "__main__":
    given = json.load(sys.stdin)
    print("\n" + json.dumps((stock_load_inline if given["backend"] == "cpp" else kernelbench)(given)))
