"""Looking inside a kernel that builds."""

from dataclasses import replace

from kernelsweep.agents.tools.tool import Answer, Request, Tool, evaluates


async def _profile(request: Request) -> Answer:
    from kernelsweep.evaluator.profiling.render import describe_change  # jinja2 is slow to import

    answer = await evaluates("profile")(request)
    earlier = [evaluation.profile for evaluation in request.earlier if evaluation.profile]
    if not (earlier and answer.evaluation and answer.evaluation.profile):
        return answer
    return replace(answer, text=f"{answer.text}\n\n{describe_change(earlier[-1], answer.evaluation.profile)}")


PROFILE = Tool(
    "profile_kernel",
    "Profile one forward call, kernel by kernel: time, what limits it, hints, and the change since your "
    "last profile.",
    _profile,
    sets=("profiling",),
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
