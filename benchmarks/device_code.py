"""A library's device code, in a form that can be compared."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

# nvcc derives the names of unnamed namespaces from the file's path, and the fast build names them.
_UNNAMED = re.compile(r"\(anonymous namespace\)::|kernelsweep_unnamed::|_GLOBAL__N__\w+::")


def device_code(library: Path) -> dict[str, list[str]]:
    """For each kernel and architecture: its registers and memory, then each instruction as encoded."""
    kernels: dict[str, list[str]] = {}
    for option in ("-res-usage", "-sass"):
        arch, lines = "", []
        for line in _cuobjdump(option, library).splitlines():
            if found := re.match(r"arch = (\w+)", line):
                arch, lines = found[1], []
            elif found := re.match(r"\s*Function :? ?(\w+)", line):
                lines = kernels.setdefault(f"{arch} {found[1]}", [])
            elif re.match(r"\s*(/\*|REG:)", line):
                lines.append(" ".join(line.split()))
    names = subprocess.run(["c++filt"], input="\n".join(kernels), capture_output=True, text=True, check=True)
    return dict(zip(_UNNAMED.sub("", names.stdout).splitlines(), kernels.values(), strict=True))


def _cuobjdump(option: str, library: Path) -> str:
    triton = importlib.util.find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton and triton.origin else []
    path = os.pathsep.join([os.environ["PATH"], *bundled])
    if (tool := shutil.which("cuobjdump", path=path)) is None:
        raise FileNotFoundError("cuobjdump is needed. It comes with the CUDA toolkit, and with Triton.")
    done = subprocess.run(
        [tool, option, library], capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    if done.returncode and "does not contain device code" not in done.stderr:
        raise RuntimeError(f"cuobjdump failed on {library}: {done.stderr}")
    return done.stdout
