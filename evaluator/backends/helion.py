"""Helion: PyTorch's operators on tiles, compiled to Triton."""

import os
from pathlib import Path

from kernelsweep.evaluator.backends.built_in import GpuBackend
from kernelsweep.evaluator.backends.jit_watch import JitWatch
from kernelsweep.evaluator.backends.triton import Triton


class Helion(GpuBackend):
    name = extra = "helion"
    packages = {"helion": "helion"}  # noqa: RUF012
    aliases = {"hl": "helion.language"}  # noqa: RUF012
    compiler_code = r"helion\b"
    launcher_code = r"triton\.(runtime|compiler|backends)\b"

    def version(self) -> str:
        return f"{super().version()}, {Triton().version()}"

    def watch(self, watch: JitWatch, cache: Path, arch: str | None) -> None:
        os.environ["HELION_CACHE_DIR"] = str(cache / "helion")
        # A kernel with no config would otherwise hold the card for minutes, searching for one.
        os.environ["HELION_AUTOTUNE_EFFORT"] = "none"
        watch.triton_generators["helion"] = self.name
