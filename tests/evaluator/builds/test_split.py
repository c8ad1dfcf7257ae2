"""The split as text, and when the fast path gives way. No compiler runs here."""

import random
from pathlib import Path

import pytest

from kernelsweep.evaluator.build.diagnostics import explain
from kernelsweep.evaluator.build.fast.flags import cxx_flags, nvcc_flags
from kernelsweep.evaluator.build.fast.tokens import compact
from kernelsweep.evaluator.build.pool import Fallback
from kernelsweep.evaluator.build.splitter.split import Split

FEATURES = Path(__file__).with_name("features.cu").read_text()
KERNEL = "__global__ void k(float* x) { x[0] = 1; }\n"
STOCK_NVCC = ["-gencode=arch=compute_90,code=sm_90", "-std=c++20"]


def test_each_side_gets_its_own_code_at_the_same_lines():
    split = Split(FEATURES)
    lines = FEATURES.split("\n")
    host, device = split.host_text().split("\n"), split.device_text([], with_torch=True).split("\n")
    for text, on_host, on_device in [
        ("return last_result = x;", True, False),
        ("static torch::Tensor last_result;", True, False),
        ("staged[threadIdx.x] = weights[0]", False, True),
        ("INLINE int position()", False, True),
        ("constexpr int kThreads", True, True),
        ("#define STEP 0", True, True),
    ]:
        at = next(number for number, line in enumerate(lines) if text in line)
        assert (text in host[at], text in "".join(device[at : at + 1])) == (on_host, on_device), text


def test_a_launch_becomes_a_call():
    host = Split(KERNEL + "void f(float* p) { if (p) ::k<<<n >> 1, dim3(1, 2)>>>(p); else g(); }").host_text()
    assert "if (p) (__cudaPushCallConfiguration(n >> 1, dim3(1, 2)) ? (void)0 : ::k(p)); else g();" in host


def test_a_macro_defined_in_a_kernel_outlives_it():
    assert "#define N 4" in Split("__global__ void k() {\n#define N 4\n}\nint f() { return N; }").host_text()


def test_the_host_side_ignores_edits_to_device_code():
    edited = FEATURES.replace("+= N;", "+= helper(N);\n\n  // more").replace(
        "enum class", "__device__ int helper(int n) { return n; }\nenum class"
    )
    assert compact(Split(edited).host_text()) == compact(Split(FEATURES).host_text())


@pytest.mark.parametrize(
    "code",
    [
        "void f(float* p) { k(p); }",
        "void g(float*); void f(float* p) { g<<<1, 1>>>(p); }",
        "int f() { return threadIdx.x; }",
        "void f() { auto on_device = [] __device__ (int i) { return i; }; }",
        "void f(float* p) { thrust::sort(p, p + 1); }",
        "__managed__ int shared;",
        "#ifdef __CUDACC__\nint x;\n#endif",
        "#define MAKE(name) __global__ void name() {}\nMAKE(a)",
        "void f() {",
    ],
)
def test_what_only_nvcc_can_judge_is_left_to_it(code):
    with pytest.raises(Fallback):
        Split(KERNEL + code).host_text()


def test_damaged_code_is_split_or_declined_and_never_crashes():
    rng = random.Random(0)
    outcomes = set()
    for _ in range(400):
        start = rng.randrange(len(FEATURES))
        noise = rng.choice(["", "", "<", "template", ";", "::", '"', "namespace", "<<<", "=", "\n#"])
        text = FEATURES[:start] + noise + FEATURES[start + rng.choice([0, 1, 5, 40, 9999]) :]
        try:
            split = Split(text)
            assert split.host_text().count("\n") == text.count("\n")
            split.device_text([], with_torch=False)
            outcomes.add("split")
        except Fallback:
            outcomes.add("declined")
    assert outcomes == {"split", "declined"}


@pytest.mark.parametrize(
    "flag", ["-rdc=true", "-Werror", "-include x.h", "-DX=$(id)", "-G", "-Xcompiler -fpermissive"]
)
def test_an_unknown_flag_means_a_stock_build(flag):
    with pytest.raises(Fallback):
        nvcc_flags([flag], STOCK_NVCC)


def test_flags_merge_as_torch_merges_them():
    given = ["-O3", "-gencode", "arch=compute_80,code=sm_80", "-std=c++17", "-Xcompiler", "-fopenmp,-Wall"]
    nvcc, host = nvcc_flags(given, STOCK_NVCC)
    assert nvcc == ["-O3", "-gencode=arch=compute_80,code=sm_80", "-std=c++17", "-Xcompiler=-fopenmp,-Wall"]
    assert host.all == ["-std=c++17", "-O3", "-fopenmp", "-Wall"]
    assert cxx_flags(["-O3 -funroll-loops"], []).for_header == cxx_flags(["-O2"], []).for_header


def test_an_error_in_a_header_is_shown_where_the_submission_caused_it():
    output = """[1/3] c++ -MMD -c main.cpp -o main.o
FAILED: main.o
main.cpp:1:5: warning: unused variable 'x'
/usr/include/c++/12/bits/stl_algo.h: In instantiation of 'void std::sort(T, T)':
main.cpp:2:9:   required from here
/usr/include/c++/12/bits/stl_algo.h:1938:50: error: no match for 'operator-'
ninja: build stopped: subcommand failed."""
    assert explain(output, {"main.cpp": [1, 3]}, "int x;\n\n  sort(a, b);") == (
        "submission.py:3: error: no match for 'operator-' (in c++/12/bits/stl_algo.h)\n    sort(a, b);"
    )
