"""CUDA C++ with ThunderKittens' headers. They have no package, so the user names a checkout."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelsweep.evaluator.backends.backend import HeaderLibrary
from kernelsweep.evaluator.backends.built_in import GpuBackend, nvcc_version
from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.records.base import HarnessError

ROOT_VARIABLE = "THUNDERKITTENS_ROOT"
_HOW = (
    "Get it with `git clone https://github.com/HazyResearch/ThunderKittens`, "
    f"and set {ROOT_VARIABLE} to that folder."
)
_OLDEST_NVCC = (12, 8)
_FLAGS = ("-std=c++20", "--extended-lambda", "-DNDEBUG", "-Xcompiler=-fno-strict-aliasing")
# By the major compute capability.
_GENERATIONS = {"8": "-DKITTENS_AMPERE", "9": "-DKITTENS_HOPPER", "10": "-DKITTENS_BLACKWELL"}


class ThunderKittens(GpuBackend):
    name = "thunderkittens"
    needs_nvcc = True
    builds_extensions = True
    companions = ("cuda",)

    def require(self) -> None:
        _folders()
        if find_toolchain(with_cuda=True).cuda_version < _OLDEST_NVCC:
            raise HarnessError(f"ThunderKittens needs nvcc 12.8 or later, and this is {nvcc_version()}.")

    def version(self) -> str:
        return f"ThunderKittens {_headers_digest(_folders())}, {nvcc_version()}"

    def header_libraries(self, arch: str | None) -> Sequence[HeaderLibrary]:
        # Any other card gets the tiles that need nothing newer than Ampere.
        generation = _GENERATIONS.get((arch or "").partition(".")[0], _GENERATIONS["8"])
        return [HeaderLibrary(self.name, _headers_digest(_folders()), _folders(), [*_FLAGS, generation])]

    def prepare(self, cache: Path, arch: str | None) -> None:
        super().prepare(cache, arch)
        expose_driver()


def expose_driver() -> None:
    """The headers call the driver to describe TMA copies, and not every toolkit has a libcuda to link to."""
    try:
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    except OSError:  # a machine that only builds must still be able to import the extension
        sys.setdlopenflags(os.RTLD_LAZY)


def _folders() -> tuple[Path, ...]:
    if not (named := os.environ.get(ROOT_VARIABLE)):
        raise HarnessError(f"{ROOT_VARIABLE} is not set, so ThunderKittens cannot be found. {_HOW}")
    root = Path(named).expanduser().resolve()
    if not (root / "include" / "kittens.cuh").is_file():
        raise HarnessError(f"{ROOT_VARIABLE} is {root}, which holds no include/kittens.cuh. {_HOW}")
    return root / "include", root / "prototype"


@functools.cache
def _headers_digest(folders: tuple[Path, ...]) -> str:
    """It stands for a version: a checkout has no number, and may have been edited since its last commit."""
    files = [path for folder in folders for path in sorted(folder.rglob("*")) if path.is_file()]
    return digest([path.read_text(encoding="utf-8", errors="replace") for path in files])[:12]
