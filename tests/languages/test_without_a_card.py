"""Each language's real compiler, for Hopper, in the confined process that imports a submission."""

import json
import re

import pytest

from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.build.jit_cache import jit_folder, seed_jit_cache
from kernelsweep.evaluator.profiling.disassembly import disassemble
from kernelsweep.evaluator.records.build import BuildOrder
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.discovery import read_problem
from tests.languages import cases
from tests.languages.hopper_kernels import with_cuda_source

pytestmark = pytest.mark.nvcc

_TRITON = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

def compile_for_hopper(kernel, **constants):
    kinds = {name: "*fp32" if name in ("a", "b", "out") else "i32" for name in kernel.arg_names}
    kind = GluonASTSource if kernel.is_gluon() else ASTSource
    source = kind(kernel, kinds | dict.fromkeys(constants, "constexpr"), constants)
    triton.compile(source, target=GPUTarget("cuda", 90, 32))
"""
# These compile an example's kernel as its first call would.
FIRST_CALL = {
    "tilelang": "",
    "triton": _TRITON + "compile_for_hopper(product_kernel, BLOCK=1024)\n",
    "gluon": _TRITON + "compile_for_hopper(product_kernel, BLOCK=1024)\n",
    "helion": _TRITON
    + """
launcher = product.bind((torch.empty(4096), torch.empty(4096))).compile_config(product.configs[0])
generated = launcher.__globals__["_helion_product"]
compile_for_hopper(generated, **{name: 1024 for name in generated.arg_names if "BLOCK" in name})
""",
    # For any other target than its default, which is sm_90a, the DSL does not go on to load the kernel.
    "cute": """
tensor = from_dlpack(torch.empty(4096)).mark_layout_dynamic(leading_dim=0)
cute.compile(product, tensor, tensor, tensor, cuda.CUstream(0), options="--gpu-arch sm_90")
""",
    "cutile": """
from cuda.tile import compilation
array = compilation.ArrayConstraint(
    ct.float32, 1, index_dtype=ct.int32, stride_lower_bound_incl=0,
    alias_groups=(), may_alias_internally=False,
)
convention = compilation.CallingConvention.cutile_python_v1()
signature = compilation.KernelSignature([array] * 3 + [1024], convention)
compilation.export_kernel(product_kernel, [signature], "kernel", gpu_code="sm_90", output_format="cubin")
""",
}
# The cache is what outlives the process.
REPORT = """
import json
from kernelsweep.evaluator.backends.backend import BACKENDS
backend = BACKENDS["triton"]
with open("jit/report.json", "w") as file:
    json.dump([backend.compiled_kernels(), backend.kernel_languages()], file)
"""


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    path = tmp_path_factory.mktemp("languages") / "product.py"
    path.write_text(cases.problem())
    return read_problem(path, "cuda")


def order(problem, backend, source):
    return BuildOrder(problem=problem, source=source, settings=EvalSettings(backend=backend), arch="9.0")


@pytest.fixture(scope="module")
def build(problem):
    builder = Builder()

    yield lambda backend, source: builder.build(order(problem, backend, source))
    builder.close()


@pytest.mark.parametrize("language", cases.JIT_LANGUAGES)
def test_a_kernel_is_known_by_the_name_in_its_binary(language, build, problem, tmp_path):
    # Under another backend, since each must recognise the others' kernels.
    source = cases.honest(language) + FIRST_CALL[language] + REPORT
    built = build("triton", source)
    assert built.failure is None, built.error
    seed_jit_cache(order(problem, "triton", source), tmp_path)
    own, languages = json.loads((jit_folder(tmp_path) / "report.json").read_text())
    listing = disassemble(sorted(jit_folder(tmp_path).rglob("*.cubin")), "sass", tmp_path)
    (name,) = own
    assert own[name] and languages[name] == language
    assert re.search(rf"\b{name}\b", listing) and "STG" in listing, listing


@pytest.mark.parametrize("language", [*cases.JIT_LANGUAGES, "triton"])
def test_a_name_that_does_not_exist_is_a_compile_error_at_its_line(language, build):
    source = cases.broken(language)
    built = build(language, source + FIRST_CALL[language])
    assert built.failure == "compile_error"
    line = cases.line_of("no_such_thing", source)
    assert re.search(rf"submission.py\"?, line {line}\b", built.error), built.error
    assert "\x1b" not in built.error and "/scratch/" not in built.error


@pytest.mark.parametrize(
    "language, old, new",
    [
        ("cute", "+ 1.0", "+ mistake"),
        ("cute", "    if i <", "    if i > 5:  # a mistake\n        return\n    if i <"),
        ("tilelang", "+ 1.0", '+ T.call_extern("float32", "mistake")'),
    ],
    ids=["an undefined variable", "an early return", "an error from nvcc"],
)
def test_an_error_that_the_compiler_wraps_keeps_its_line(language, old, new, build):
    source = cases.honest(language).replace(old, new)
    built = build(language, source + FIRST_CALL[language])
    assert f"submission.py, line {cases.line_of('mistake', source)}\n" in built.error, built.error


@pytest.mark.parametrize("language", cases.HEADER_LANGUAGES)
def test_an_example_builds_from_its_headers(language, build):
    built = build(language, cases.honest(language))
    assert built.failure is None, built.error
    assert [(each.language, each.build_path) for each in built.extensions] == [(language, "fast")]


@pytest.mark.parametrize("language", cases.HEADER_LANGUAGES)
def test_an_error_in_a_template_s_use_is_at_its_line(language, build):
    source = cases.broken(language)
    built = build(language, source)
    assert built.failure == "compile_error"
    assert f"submission.py:{cases.line_of('no_such_thing', source)}: error" in built.error, built.error


def test_cuda_may_include_cutlass_and_that_alone_does_not_make_it_cutlass(build):
    plain = """
#include <cute/tensor.hpp>
__global__ void one(float* out) { out[threadIdx.x] = 1; }
void launch(void*, void*, void* out, int64_t, cudaStream_t) { one<<<1, 32>>>((float*)out); }
"""
    built = build("cuda", with_cuda_source("cutlass", plain))
    assert built.failure is None, built.error
    assert built.extensions[0].language is None
