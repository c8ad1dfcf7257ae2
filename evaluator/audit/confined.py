"""A reference that reads files must also load in a runner, or every submission would take the blame."""

import re

from kernelsweep.evaluator.judge.reference import Reference
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.records.base import BadProblem, HarnessError

# A runner and a second model would double the cost of auditing the many problems that read nothing.
_MAY_READ_FILES = re.compile(
    r"pretrained|\b(open|load\w*|read_\w+|fromfile|genfromtxt)\(|\bsys\.path\b|\benviron\b"
)


def require_loads_confined(state: JudgeState, reference: Reference) -> None:
    if not _MAY_READ_FILES.search(reference.problem.source):
        return
    session = state.new_session(reference.settings)
    try:
        session.load(reference, None)
    except (RunnerKilled, RunnerOutOfMemory) as error:
        raise HarnessError(f"the reference's runner failed: {error}") from error
    except RunnerFailed as error:
        raise BadProblem(
            "The reference does not load where submissions run. They have no network, and can read only "
            f"installed packages and the Hugging Face hub cache, so put its files there. {str(error)[-600:]}"
        ) from error
    finally:
        state.end_session(session)
