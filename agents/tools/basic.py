"""Build, check, submit."""

from kernelsweep.agents.tools.tool import Answer, Request, Tool, evaluates
from kernelsweep.evaluator.records.job import Evaluation


def _passed(evaluation: Evaluation) -> str:
    verdict = evaluation.verdict
    assert verdict
    text = f"Passed all {verdict.trials} trials." if verdict.trials else "Passed."
    if verdict.max_abs_err is not None:
        text += f" Largest absolute error: {verdict.max_abs_err:.3g}."
    return text


async def _submit(request: Request) -> Answer:
    evaluation = await request.evaluator.call("submit", request.code)
    return Answer("Submitted. The episode is over.", evaluation.ok, evaluation)


COMPILE = Tool(
    "compile_kernel",
    "Import the module and build its extensions, without running it. Returns the compiler's diagnostics.",
    evaluates("compile", lambda done: "Compiled."),
    sets=("default", "profiling"),
)
CHECK = Tool(
    "run_correctness",
    "Build the module and compare ModelNew with the reference on several random inputs. "
    "A mismatch says which output differs, where, and by how much.",
    evaluates("check", _passed),
    sets=("default", "profiling"),
)
SUBMIT = Tool("submit_kernel", "Submit the module for its final judgement. This ends the episode.", _submit)
