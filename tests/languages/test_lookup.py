import asyncio
import sys
from types import SimpleNamespace

import pytest

from kernelsweep.agents.tools import load_tool
from kernelsweep.agents.tools.tool import ToolInput
from kernelsweep.evaluator.records.settings import EvalSettings
from tests.languages.cases import need


def look_up(backend, name):
    need(backend)
    evaluator = SimpleNamespace(settings=EvalSettings(backend=backend), device=SimpleNamespace(arch="9.0"))
    return asyncio.run(load_tool("lookup_api").run(ToolInput(evaluator, "", {"name": name}, "1", [])))


@pytest.mark.parametrize(
    "backend, name, shown",
    [
        ("triton", "tl.dot", "input_precision"),
        ("triton", "softmax()", "triton.language.softmax(x"),
        ("gluon", "gl.BlockedLayout", "size_per_thread"),
        ("tilelang", "T.gemm", "transpose_B"),
        ("cute", "cute.arch", "thread_idx"),
        ("helion", "hl.tile", "block_size"),
        ("cutile", "ct.load", "padding_mode"),
        ("cutlass", "cute::local_tile", "Tiler"),
        ("thunderkittens", "warp::row_max", "@brief"),
        ("any", "tl.dot", "input_precision"),
    ],
)
def test_a_name_is_described(backend, name, shown):
    output = look_up(backend, name)
    assert output.ok and shown in output.text, output.text
    assert not {"tilelang", "helion", "cutlass"} & set(sys.modules)


def test_a_name_that_does_not_exist_leads_to_one_that_does():
    output = look_up("triton", "tl.tanh")
    assert not output.ok
    assert output.text.startswith("triton.language has no tanh.") and "libdevice.tanh" in output.text


@pytest.mark.parametrize(
    "name, said",
    [
        ("os.environ", "Only names in these"),
        ("triton.knobs.os.environ", "triton.knobs has no os"),
        ("tl.dot(a, b)", "one public name"),
        ("tl.__dict__", "one public name"),
        ("", "one public name"),
    ],
)
def test_only_the_language_s_public_names_are_followed(name, said):
    output = look_up("triton", name)
    assert not output.ok and said in output.text
