"""The language itself, which submissions import."""

import ctypes
import hashlib
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

cache = Path()
compiled: list[str] = []


class CompileError(Exception):
    pass


def c_kernel(name: str, source: str) -> Callable[..., None]:
    library = cache.absolute() / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    if not library.exists():
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", str(library), "-lm"]
        if (done := subprocess.run(command, input=source, capture_output=True, text=True)).returncode:
            raise CompileError(done.stderr)
    function = ctypes.CDLL(str(library))[name]
    compiled.append(name)

    def launch(*arguments: torch.Tensor | int) -> None:
        words = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
        with torch.profiler.record_function(name):  # on a CPU, this is how a trace shows a kernel
            function(*map(ctypes.c_long, words))

    return launch
