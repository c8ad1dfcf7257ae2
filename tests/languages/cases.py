"""For each language: its prompt's example, and what a model might make of it."""

import pytest

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.build.toolchain import require_toolchain
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.settings import EvalSettings

HEADER_LANGUAGES = ["cutlass", "thunderkittens"]
JIT_LANGUAGES = ["cute", "tilelang", "gluon", "helion", "cutile"]
LANGUAGES = HEADER_LANGUAGES + JIT_LANGUAGES

# Text in the example's kernel, and what turns it into a use of something that does not exist.
_MISTAKES = {
    "cutlass": ("cute::local_tile(b,", "cute::no_such_thing(b,"),
    "thunderkittens": ("warp::mul(", "warp::no_such_thing("),
    "cute": ("cute.arch.block_idx(", "cute.arch.no_such_thing("),
    "tilelang": ("T.cast(b[at]", "T.no_such_thing(b[at]"),
    "gluon": ("gl.load(b +", "gl.no_such_thing(b +"),
    "triton": ("tl.load(b +", "tl.no_such_thing(b +"),
    "helion": ("value.to(out.dtype)", "hl.no_such_thing(value)"),
    "cutile": ("ct.load(b,", "ct.no_such_thing(b,"),
}


def need(language):
    try:
        require_toolchain(language)
    except HarnessError as missing:
        pytest.skip(str(missing))


def problem():
    return BACKENDS["triton"].known_good(EvalSettings(backend="triton"))[0]


def honest(language, precision="fp32"):
    need(language)
    return BACKENDS[language].known_good(EvalSettings(backend=language, precision=precision))[1]


def wrong(language):
    return honest(language).replace(" 1.0", " 2.0")


def broken(language):
    source = honest(language).replace(*_MISTAKES[language])
    assert "no_such_thing" in source
    return source


def line_of(text, source):
    return next(number for number, line in enumerate(source.splitlines(), 1) if text in line)


def only_torch(language):
    """Its kernel is there, and never launched."""
    return honest(language) + "\n\nModelNew.forward = lambda self, a, b: a * b + 1\n"
