"""Imported by the fork server alone: work that every runner would otherwise repeat."""

import contextlib
import os
import sys
import tempfile

import numpy.random  # noqa: F401
import torch.fx.experimental.symbolic_shapes  # noqa: F401  # with SymPy, for operators on meta tensors

from kernelsweep.conf.registry import registrations
from kernelsweep.evaluator.backends.built_in import gpu_languages
from kernelsweep.evaluator.devices.torch_internals import compiler_has_bytecode, import_compiler
from kernelsweep.evaluator.isolation.warden import fork


def _write_compilers_bytecode() -> None:
    """Confined processes cannot, so where the installer wrote none, each would compile 900 modules."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        import_compiler()


if not (sys.dont_write_bytecode or compiler_has_bytecode()):
    fork(_write_compilers_bytecode)

registrations("backends")  # reads the metadata of every installed package, and remembers the answer
gpu_languages()

# What a first launch would do while it holds the card. Triton remembers each answer. Whatever fails here,
# as without Triton or a driver, is left to the runner that needs it.
with contextlib.suppress(Exception):
    import triton.experimental.gluon
    import triton.tools.tensor_descriptor  # noqa: F401
    from triton.runtime.cache import triton_key

    triton_key()  # hashes Triton's own files, hundreds of megabytes

    from triton.backends.nvidia import compiler, driver
    from triton.runtime.build import platform_key

    # Each of these starts a program.
    platform_key()
    compiler.get_ptxas(0)
    driver.library_dirs()
