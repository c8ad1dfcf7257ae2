"""Looking inside a kernel that builds."""

from dataclasses import replace

from kernelsweep.agents.tools.tool import Tool, ToolInput, ToolOutput, evaluates


async def _profile(given: ToolInput) -> ToolOutput:
    from kernelsweep.evaluator.profiling.render import describe_change  # jinja2 is slow to import

    output = await evaluates("profile")(given)
    earlier = [kernel.evaluation.profile for kernel in given.earlier if kernel.evaluation.profile]
    if not (earlier and output.evaluation and output.evaluation.profile):
        return output
    return replace(output, text=f"{output.text}\n\n{describe_change(earlier[-1], output.evaluation.profile)}")


PROFILE = Tool(
    "profile_kernel",
    "Profile one forward call, kernel by kernel: time, what limits it, hints, and the change since your "
    "last profile.",
    _profile,
)
DISASSEMBLE = Tool(
    "disassemble_kernel",
    "The machine code (sass, the default) or the ptx of your kernels, with their registers and spills.",
    evaluates("disassemble"),
    options={"format": ("sass", "ptx")},
    needs_gpu=True,
)
SANITIZE = Tool(
    "sanitize_kernel",
    "Run one forward call under compute-sanitizer: memcheck (the default) finds out-of-bounds and misaligned "
    "accesses, racecheck finds races on shared memory.",
    evaluates("sanitize"),
    options={"tool": ("memcheck", "racecheck")},
    needs_gpu=True,
)
