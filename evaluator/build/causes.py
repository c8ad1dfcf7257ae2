"""Names the cause of a failure, from the exception or the exit that showed it.

Compilers and the CUDA runtime report errors only as text, so patterns are matched against their messages.
Our own code passes a cause along with each failure, and its messages are never matched.
"""

import re
import signal

from kernelsweep.evaluator.isolation.policy import Exit
from kernelsweep.evaluator.records.build import Extension
from kernelsweep.evaluator.records.verdict import Cause, Failure

# A SIGKILL does not say who sent it, so after the first the submission runs sealed, unable to send one. This
# many in a row are then our fault. Where the kernel allows no seal, they are the submission's.
MOST_KILLS = 8

# The first that matches decides, since one error often brings others after it.
_COMPILER_SAYS: dict[Cause, str] = {
    "missing header or module": r"No such file or directory|cannot open source file",
    "link error": r"undefined (symbol|reference)|multiple definition",
    "undeclared name": r"was not declared|is undefined|has no member|not a member|does not name a type",
    "type mismatch": r"no (matching|instance of|suitable|match for)|cannot convert|incompatible with",
    "C++ or CUDA syntax": r"error: expected",
}
_RUNTIME_SAYS: dict[Cause, str] = {
    "illegal memory access": r"illegal (memory )?a(ccess|ddress)|misaligned address",
    "out of memory": r"out of memory|bad_alloc|can't allocate memory",
    "aborted": r"device-side assert",
}
# As torch, Triton, the driver and the libraries say it.
DEVICE_FULL = re.compile(r"CUDA.{0,12}out.of.memory|cudaErrorMemoryAllocation|_STATUS_ALLOC_FAILED", re.I)
_SIGNALS: dict[int | None, Cause] = {
    signal.SIGSEGV: "segmentation fault",
    signal.SIGBUS: "segmentation fault",
    signal.SIGABRT: "aborted",
}


def compiler_cause(diagnostics: str) -> Cause:
    return _matching(_COMPILER_SAYS, diagnostics) or "other compiler error"


def failure_of(unbuilt: Extension) -> Failure:
    return Failure("compile_error", compiler_cause(unbuilt.error or ""), unbuilt.error or "")


def import_cause(error: BaseException) -> Cause:
    if isinstance(error, SyntaxError):
        return "Python syntax"
    return "missing header or module" if isinstance(error, ModuleNotFoundError) else "raised an exception"


def crash_cause(error: BaseException) -> Cause:
    if isinstance(error, MemoryError):
        return "out of memory"
    return _matching(_RUNTIME_SAYS, str(error)) or "raised an exception"


def death_cause(ending: Exit) -> Cause:
    if ending.limit in ("memory", "host"):
        return "out of memory"
    return _matching(_RUNTIME_SAYS, ending.output) or _SIGNALS.get(ending.signal, "other")


def _matching(patterns: dict[Cause, str], text: str) -> Cause | None:
    return next((cause for cause, pattern in patterns.items() if re.search(pattern, text)), None)
