"""Looking inside a kernel that builds."""

from kernelsweep.agents.tools.tool import Tool, evaluates

PROFILE = Tool(
    "profile_kernel",
    "Profile one forward call, kernel by kernel: time, what limits it, hints, and the change since your "
    "last profile.",
    evaluates("profile"),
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
