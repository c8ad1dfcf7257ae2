"""How fast a kernel is."""

from kernelsweep.agents.kernels import Kernel, fastest_first
from kernelsweep.agents.tools.tool import Tool, ToolInput, ToolOutput


async def _measure(given: ToolInput) -> ToolOutput:
    evaluation = await given.evaluator.call("measure", given.code)
    kernel = Kernel(given.id, given.code, evaluation)
    text = f"This is kernel {kernel.id}. {kernel.feedback}"
    best = fastest_first([*given.earlier, kernel])[0]
    if best.speedup is not None:
        text += (
            f"\nBest so far: {'this one' if best is kernel else f'kernel {best.id}, {best.speedup:.3f}x'}."
        )
    return ToolOutput(text, evaluation.ok, evaluation)


MEASURE = Tool(
    "measure_kernel",
    "Build the module, check it against the reference, and time both. Returns the kernel's id, the two "
    "times, the speedup and your best so far, or why it failed.",
    _measure,
)
