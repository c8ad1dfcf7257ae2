"""Gluon: Triton's compiler, with layouts, shared memory and barriers left to the author."""

from kernelsweep.evaluator.backends.built_in import GpuBackend


class Gluon(GpuBackend):
    """Every torch that kernelsweep runs on brings a Triton that has it."""

    name = extra = "gluon"
    packages = {"triton": "triton"}  # noqa: RUF012
    aliases = {"gl": "triton.experimental.gluon.language", "gluon": "triton.experimental.gluon"}  # noqa: RUF012
