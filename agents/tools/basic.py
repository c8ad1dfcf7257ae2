"""Build, check, submit."""

from dataclasses import replace

from kernelsweep.agents.tools.tool import Tool, ToolInput, ToolOutput, evaluates

_SUBMITTED = "Submitted. The episode is over."


async def _submit(given: ToolInput) -> ToolOutput:
    evaluation = await given.evaluator.call("submit", given.code)
    return ToolOutput(_SUBMITTED, evaluation.ok, evaluation)


async def _nominate(given: ToolInput) -> ToolOutput:
    return ToolOutput(_SUBMITTED)


COMPILE = Tool(
    "compile_kernel",
    "Import the module and build its extensions, without running it. Returns the compiler's diagnostics.",
    evaluates("compile"),
)
CHECK = Tool(
    "run_correctness",
    "Build the module and compare ModelNew with the reference on several random inputs. "
    "A mismatch says which output differs, where, and by how much.",
    evaluates("check"),
)
SUBMIT = Tool("submit_kernel", "Submit the module for its final judgement. This ends the episode.", _submit)
# Under `submit: best`, the kernel that the model submits only joins the candidates.
NOMINATE = replace(SUBMIT, run=_nominate)
