"""Imported by the fork server alone: work that every runner would otherwise repeat."""

import contextlib
import importlib

import numpy.random  # noqa: F401

from kernelsweep.conf.registry import registrations
from kernelsweep.evaluator.backends.built_in import gpu_languages

registrations("backends")  # reads the metadata of every installed package, and remembers the answer
gpu_languages()

with contextlib.suppress(ImportError):
    importlib.import_module("cuda.bindings.driver")

with contextlib.suppress(ImportError):
    import triton.experimental.gluon  # noqa: F401  # a first launch imports it, in any language
    from triton.runtime.cache import triton_key

    triton_key()  # hashes Triton's own files, hundreds of megabytes, and remembers the answer
