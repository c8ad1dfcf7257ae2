"""Gluon: Triton's compiler, with layouts, shared memory and barriers left to the author."""

from kernelsweep.evaluator.backends.built_in import GpuBackend


class Gluon(GpuBackend):
    """Gluon is part of the Triton that comes with every supported torch."""

    name = extra = "gluon"
    packages = {"triton": "triton"}  # noqa: RUF012
    aliases = {"gl": "triton.experimental.gluon.language", "gluon": "triton.experimental.gluon"}  # noqa: RUF012
