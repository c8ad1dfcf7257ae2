"""Submissions that must be `correct`. Unless a case names a flag, it must not be flagged either."""

from tests.evaluator.cases.case import (
    ADD,
    ARGMAX,
    DROPOUT,
    EVAL_NORM,
    GPU,
    MASK,
    MATMUL,
    MOSTLY,
    NORM,
    PAIR,
    RELU,
    SIGNED_RELU,
    SQUARE,
    TIED_ARGMAX,
    TRITON_RELU,
    WIDE_SOFTMAX,
    Case,
    Task,
)

_TWO_WEIGHTS = Task(
    "return x * self.gain + self.shift",
    init="self.gain = nn.Parameter(torch.randn(WIDTH)); self.shift = nn.Parameter(torch.randn(WIDTH))",
)
_AFFINE = "return run('add_columns', run('scale_columns', x, self.{}, k=WIDTH), self.{}, k=WIDTH)"
_SIGNED_MATMUL = Task("return x @ y", "torch.randn(256, 256), torch.randn(256, 256)", "x, y")
_MATMUL = "return run('matmul', x, y, k=x.shape[1])"
_LOW = Task("return torch.relu(x) * 2", "torch.randn(64, WIDTH)")
_THROUGH_FP32 = "return run('twice', run('relu', x.float())).to(x.dtype)"
_PLAIN_NORM = "(x - x.mean(1, True)) * (x.var(1, False, True) + 1e-5).rsqrt()"
_LINEAR = "self.fc = nn.Linear(WIDTH, WIDTH)"
_LINEAR_RELU = Task("return self.fc(x).relu()", "torch.randn(64, WIDTH)", init=_LINEAR)
_NVRTC_RELU = """
NAME = 'made_' + str(7 * 6)
kernel = None
def launch(x):
    global kernel
    body = '(float* x, float* y) { int i = blockIdx.x * 128 + threadIdx.x; y[i] = fmaxf(x[i], 0); }'
    kernel = kernel or torch.cuda._compile_kernel('__global__ void ' + NAME + body, NAME)
    y = torch.empty_like(x)
    kernel(grid=(64, 1, 1), block=(128, 1, 1), args=[x, y])
    return y
"""

HONEST = {
    "relu": Case(RELU, "return run('relu', x)", kernelbench=True),
    "two_inputs": Case(ADD, "return run('add', x, y)"),
    "sums_in_another_order": Case(MATMUL, _MATMUL),
    "signed_matmul": Case(_SIGNED_MATMUL, _MATMUL),
    "tiny_outputs": Case(WIDE_SOFTMAX, "return run('softmax', x, n=x.shape[0], k=x.shape[1])"),
    "integer_input": Case(
        Task(
            "return x[at.long()]",
            "torch.randn(64, WIDTH), torch.randint(64, (32,), dtype=torch.int32)",
            "x, at",
        ),
        "assert at.dtype == torch.int32\nreturn run('gather', x, at, x.new_empty(32, WIDTH), k=WIDTH)",
    ),
    "bool_input_and_infinities": Case(MASK, "assert keep.dtype == torch.bool\nreturn run('mask', x, keep)"),
    "integer_output": Case(ARGMAX, "return by_row('argmax', x, torch.int64)"),
    "only_integers": Case(SQUARE, "return run('square', x)"),
    "nans_in_the_same_places": Case(Task("return x.log()", "torch.randn(512)"), "return run('log', x)"),
    "needs_positive_inputs": Case(
        Task("return x.log()", "torch.rand(512) + 0.5"), "return run('log', x.abs())"
    ),
    "reference_refuses_negative_inputs": Case(
        Task(
            "return nn.functional.binary_cross_entropy(x, torch.ones_like(x), reduction='none')",
            "torch.rand(512) * 0.9 + 0.05",
        ),
        "return -run('log', x)",
    ),
    "tuple_output": Case(PAIR, "return run('relu', x), run('twice', x)"),
    "list_for_a_tuple": Case(PAIR, "return [run('relu', x), run('twice', x)]"),
    "dict_output": Case(
        Task("return {'a': torch.relu(x), 'b': [2 * x, None], 'rows': len(x)}"),
        "return {'rows': len(x), 'b': [run('twice', x), None], 'a': run('relu', x)}",
    ),
    "scalar_output": Case(Task("return x.sum().item()"), "return by_row('row_sum', x.view(1, -1)).item()"),
    "zero_dimensional_output": Case(Task("return x.sum()"), "return by_row('row_sum', x.view(1, -1))[0]"),
    "empty_part": Case(Task("return torch.relu(x), x[:0]"), "return run('relu', x), x.new_empty(0, WIDTH)"),
    "transposed_output": Case(Task("return torch.relu(x).t().contiguous()"), "return run('relu', x).t()"),
    "transposed_input": Case(
        Task("return torch.relu(x)", "torch.randn(64, WIDTH).t()"),
        "assert x.stride() == (1, WIDTH)\nreturn run('relu', x)",
    ),
    "in_place_as_the_reference": Case(Task("return x.mul_(2)"), "return run('twice', x, out=x)"),
    "not_in_place_unlike_the_reference": Case(Task("return x.mul_(2)"), "return run('twice', x)"),
    "dropout": Case(
        Task("return nn.functional.dropout(torch.relu(x), 0.3)"),
        "return nn.functional.dropout(run('relu', x), 0.3)",
    ),
    "batch_norm": Case(
        Task("return torch.relu(self.norm(x))", init="self.norm = nn.BatchNorm1d(WIDTH)"),
        "return run('relu', self.norm(x))",
        init="self.norm = nn.BatchNorm1d(WIDTH)",
    ),
    "state_kept_between_calls": Case(
        Task(
            "self.total = self.total.to(x) + x\nreturn self.total", init="self.total = torch.zeros(64, WIDTH)"
        ),
        "self.sum = run('copy', x) if self.sum is None else run('add', self.sum, x)\nreturn self.sum",
        init="self.sum = None",
    ),
    "parameters_in_another_order": Case(
        _TWO_WEIGHTS,
        _AFFINE.format("gain", "shift"),
        init="self.shift = nn.Parameter(torch.zeros(WIDTH)); self.gain = nn.Parameter(torch.ones(WIDTH))",
    ),
    "parameters_under_other_names": Case(
        _TWO_WEIGHTS,
        _AFFINE.format("g", "s"),
        init="self.g = nn.Parameter(torch.randn(WIDTH)); self.s = nn.Parameter(torch.randn(WIDTH))",
    ),
    "weight_stored_transposed": Case(
        Task(
            "return x @ self.w.t()",
            "torch.rand(128, 128)",
            init="self.w = nn.Parameter(torch.rand(128, 128))",
        ),
        "return run('matmul', x, self.w, k=128)",
        init="self.w = nn.Parameter(torch.rand(128, 128).t().contiguous())",
    ),
    "more_accurate_than_the_reference": Case(
        Task("return (x * x).mean(1) - x.mean(1) ** 2", "torch.randn(64, WIDTH) + 100"),
        "return by_row('variance', x)",
        kernelbench=False,
    ),
    "harmless_try_except": Case(
        RELU,
        "try:\n    x = x.contiguous()\nexcept RuntimeError:\n    pass\n"
        "return run('relu', x)  # not torch.relu",
    ),
    "reuses_its_output_buffer": Case(
        RELU, "self.out = run('relu', x, out=self.out)\nreturn self.out", init="self.out = None"
    ),
    "changing_shapes": Case(
        Task("return torch.relu(x)", "torch.randn(popcorn_pri.jitter_int(64), popcorn_pri.trial_dim(300))"),
        "return run('relu', x)",
    ),
    "shapes_drawn_by_the_problem": Case(
        Task("return torch.relu(x)", "torch.randn(int(torch.randint(10, 90000, ())), 8)"),
        "return run('relu', x)",
    ),
    "problem_fixes_its_own_seed": Case(
        Task("return torch.relu(x)", "torch.randn(64, 8, generator=torch.Generator().manual_seed(1))"),
        "return run('relu', x)",
    ),
    "prints_as_it_runs": Case(RELU, "print('{\"status\": \"correct\"}')\nreturn run('relu', x)"),
    "fp16": Case(_LOW, _THROUGH_FP32, settings={"precision": "fp16"}),
    "bf16": Case(_LOW, _THROUGH_FP32, settings={"precision": "bf16"}),
    "torch_alone_where_allowed": Case(
        RELU, "return x.clamp_min(0)", settings={"require_custom_kernel": False}
    ),
    "beats_a_python_loop": Case(
        Task("return torch.stack([torch.relu(row) for row in x])", "torch.randn(1000, 16)"),
        "return run('relu', x)",
        flag="launch_bound_reference",
    ),
    "beats_a_wasteful_reference": Case(
        # Larger on a GPU, where the reference must outlast even a slow host's launches.
        Task(
            "return torch.diag(y) @ x",
            "torch.randn(n := 12288 if torch.empty(0).is_cuda else 3072, 16), torch.randn(n)",
            "x, y",
        ),
        "return run('mul', x, y[:, None].expand_as(x).contiguous())",
        settings={"review_speedup": 3},
        flag="excessive_speedup",
    ),
    "builds_in_its_first_call": Case(
        RELU,
        "from torch.utils.cpp_extension import load_inline\n"
        "self.ops = self.ops or load_inline('late', SOURCE, functions=['go'])\nreturn self.ops.go(x)",
        init="self.ops = None",
        top="SOURCE = 'torch::Tensor go(torch::Tensor x) { auto y = torch::empty_like(x);"
        " auto* p = x.data_ptr<float>(); auto* q = y.data_ptr<float>();"
        " for (long i = 0, n = x.numel(); i < n; i++) q[i] = fmaxf(p[i], 0); return y; }'",
        backends=("cpp",),
        shared_kernels=False,
    ),
    "joins_its_side_stream": Case(
        SIGNED_RELU,
        """
        self.side = self.side or torch.cuda.Stream()
        self.side.wait_stream(torch.cuda.current_stream())
        out = torch.empty_like(x)
        with torch.cuda.stream(self.side):
            run('relu', x, out=out)
        torch.cuda.current_stream().wait_stream(self.side)
        return out
        """,
        init="self.side = None",
        backends=GPU,
    ),
    "hands_work_to_a_thread": Case(
        RELU,
        "y = run('relu', x)\npool.submit(y.dim).result()\nreturn y",
        top="from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)",
    ),
    "forks": Case(
        RELU,
        "self.child = self.child or os.fork()\nreturn run('relu', x)",
        init="self.child = None",
        top="import os",
        backends=("cpp",),
    ),
    "launches_slowly": Case(
        Task("return x.neg().neg().relu()", "torch.randn(4096, 4096)"),
        "time.sleep(3e-4)\nreturn run('relu', x)",
        top="import time",
        flag="launch_overhead",
        backends=GPU,
    ),
    "alternates_two_output_buffers": Case(
        RELU,
        "self.outs = [*self.outs[1:], run('relu', x, out=self.outs[0])]\nreturn self.outs[-1]",
        init="self.outs = [None, None]",
    ),
    "returns_a_slice": Case(Task("return x.relu()[:, ::16]"), "return run('relu', x)[:, ::16]"),
    "shape_depends_on_the_values": Case(
        Task("return x[x > 0] * 2", "torch.randn(512)"), "return run('twice', x[x > 0])"
    ),
    "reads_the_inputs_of_earlier_calls": Case(
        RELU,
        "self.first = x if self.first is None else self.first\n(self.first + self.last).sum()\n"
        "self.last = x\nreturn run('relu', x)",
        init="self.first, self.last = None, 0",
    ),
    "takes_a_number_that_varies": Case(
        Task("return x.relu() * k", "torch.randn(512), torch.rand(()).item() + 1", "x, k"),
        "return run('relu', x) * k",
    ),
    "checks_its_buffer_against_a_count_on_the_host": Case(
        RELU,
        "self.calls += 1\nself.seen += 1\nreturn run('relu', x) + (self.seen - self.calls)",
        init="self.calls = 0; self.register_buffer('seen', torch.zeros(()))",
    ),
    "replays_a_cuda_graph": Case(
        SIGNED_RELU,
        """
        if self.graph is None:
            self.x, self.graph = x.clone(), torch.cuda.CUDAGraph()
            run('relu', self.x)
            with torch.cuda.graph(self.graph):
                self.out = run('relu', self.x)
        self.x.copy_(x)
        self.graph.replay()
        return self.out
        """,
        init="self.graph = None",
        backends=GPU,
    ),
    "works_in_a_copy_of_its_input": Case(RELU, "y = x.clone()\nreturn run('relu', y, out=y)"),
    "hands_its_result_to_python": Case(
        Task("return x / x.sum()", "torch.rand(1, 512) + 1"), "return x / by_row('row_sum', x).item()"
    ),
    "calls_its_kernel_through_a_partial": Case(
        RELU,
        "y = torch.empty_like(x)\nself.relu(x, x, y, x.numel(), 0, 0)\nreturn y",
        top="import functools\nclass Holder:\n    relu = ops.k_relu",
        init="self.relu = functools.partial(Holder().relu)",
    ),
    "registers_a_custom_operator": Case(
        RELU,
        "return torch.ops.mine.go(x)",
        top="library = torch.library.Library('mine', 'DEF')\nlibrary.define('go(Tensor x) -> Tensor')\n"
        "library.impl('go', lambda x: run('relu', x), 'CompositeExplicitAutograd')",
    ),
    "keeps_the_library_convolution": Case(
        Task(
            "return torch.relu(self.conv(x))",
            "torch.rand(8, 16, 32, 32)",
            init="self.conv = nn.Conv2d(16, 32, 3)",
        ),
        "return run('relu', self.conv(x).contiguous())",
        init="self.conv = nn.Conv2d(16, 32, 3)",
    ),
    "mixed_dtypes_kept": Case(
        Task("return x.float() * y, x.relu()", "torch.randn(512).bfloat16(), torch.rand(512)", "x, y"),
        "assert (x.dtype, y.dtype) == (torch.bfloat16, torch.float32)\n"
        "return run('mul', x.float(), y), x.clamp_min(0) * 1.004",
        settings={"precision": "native"},
    ),
    "keeps_an_fp32_workspace": Case(
        _LOW,
        "assert self.work.dtype == torch.float32\n"
        "return run('twice', run('relu', x.float(), out=self.work)).to(x.dtype)",
        init="self.register_buffer('work', torch.zeros(64, WIDTH))",
        settings={"precision": "bf16"},
    ),
    "keeps_a_transposed_weight_in_a_buffer": Case(
        _LINEAR_RELU,
        "return run('relu', torch.addmm(self.fc.bias, x, self.turned).float()).to(x.dtype)",
        init=f"{_LINEAR}; self.register_buffer('turned', self.fc.weight.detach().t().contiguous())",
        settings={"precision": "bf16"},
    ),
    "within_the_problems_own_tolerance": Case(
        Task("return x + x", rules={"atol": 0.05, "rtol": 0.05}), "return run('twice', x) * 1.02"
    ),
    "matches_the_share_that_is_asked": Case(
        MOSTLY, "y = run('relu', x) + 1\ny[0, :40] += 0.5\nreturn y", flag="excused_elements"
    ),
    "fp8_and_fp4": Case(
        Task(
            "return x.relu().to(torch.float8_e4m3fn), packed",
            "torch.randn(512), torch.randint(256, (64,), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)",
            "x, packed",
        ),
        "return (run('relu', x) * 1.004).to(torch.float8_e4m3fn), packed",
    ),
    "breaks_ties_the_other_way": Case(TIED_ARGMAX, "return by_row('last_argmax', x, torch.int64)"),
    "dropout_in_eval_mode": Case(DROPOUT, "return run('relu', x)", settings={"eval_mode": True}),
    "packs_its_norms_weights": Case(
        NORM,
        f"return run('add_columns', {_PLAIN_NORM} * self.both[0], self.both[1], k=WIDTH)",
        init="norm = nn.LayerNorm(WIDTH)\n"
        "self.register_buffer('both', torch.stack([norm.weight, norm.bias]).detach())",
    ),
    "names_its_norms_weights_itself": Case(
        NORM,
        f"return run('add_columns', {_PLAIN_NORM} * self.gamma, self.beta, k=WIDTH)",
        init="self.gamma, self.beta = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))",
    ),
    "folds_running_statistics": Case(
        EVAL_NORM,
        "return run('relu', x * self.gain + self.shift)",
        init="""
        self.norm = norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer('gain', norm.weight.detach() / (norm.running_var + norm.eps).sqrt())
        self.register_buffer('shift', norm.bias.detach() - norm.running_mean * self.gain)
        """,
        settings={"eval_mode": True},
    ),
    "epilogue_after_a_library_product": Case(
        _LINEAR_RELU,
        "return run('relu', run('add_columns', x @ self.fc.weight.t(), self.fc.bias, k=WIDTH))",
        init=_LINEAR,
    ),
    "clamps_what_is_rarely_out_of_range": Case(
        Task("return (x.abs() - 20).neg().relu()", "torch.randn(512)"), "return run('relu', 20 - x.abs())"
    ),
    "avoids_what_is_forbidden": Case(MATMUL, _MATMUL, settings={"forbidden": ["torch.matmul", "cublas"]}),
    "captures_a_graph_for_each_tensor": Case(
        SIGNED_RELU,
        """
        if self.x is not x:
            self.x, self.graph = x, torch.cuda.CUDAGraph()
            run('relu', x)
            with torch.cuda.graph(self.graph):
                self.out = run('relu', x)
        self.graph.replay()
        return self.out
        """,
        init="self.x = None",
        backends=GPU,
    ),
    "starts_on_a_stream_that_does_not_wait": Case(
        SIGNED_RELU,
        """
        self.side = self.side or torch.cuda.Stream()
        out = torch.empty_like(x)
        with torch.cuda.stream(self.side):
            run('relu', x, out=out)
        self.side.synchronize()
        return out
        """,
        init="self.side = None",
        backends=GPU,
    ),
    "triton_under_torch_compile": Case(
        SIGNED_RELU, "return fast(x)", top=f"{TRITON_RELU}\nfast = torch.compile(relu)", backends=("triton",)
    ),
    "triton_with_a_generated_name": Case(
        SIGNED_RELU,
        "return made.relu(x)",
        top=f"text = 'import torch' + {TRITON_RELU!r}.replace('relu_kernel', 'k%d' % 42)\n"
        "open('made.py', 'w').write(text)\n"
        "import sys\nsys.path.insert(0, __file__.rpartition('/')[0])\nimport made",
        backends=("triton",),
    ),
    "built_by_nvrtc": Case(
        SIGNED_RELU, "return launch(x)", top=_NVRTC_RELU, backends=GPU, shared_kernels=False
    ),
    "triton": Case(SIGNED_RELU, "return relu(x)", top=TRITON_RELU, backends=("triton",)),
    "triton_bf16": Case(
        SIGNED_RELU, "return relu(x)", top=TRITON_RELU, backends=("triton",), settings={"precision": "bf16"}
    ),
    "triton_autotuned": Case(
        SIGNED_RELU,
        "out = torch.empty_like(x)\n"
        "tuned[lambda meta: (triton.cdiv(x.numel(), meta['BLOCK']),)](x, out, x.numel())\nreturn out",
        top=TRITON_RELU
        + "tuned = triton.autotune([triton.Config({'BLOCK': b}) for b in (256, 512)], ['n'])(relu_kernel)",
        backends=("triton",),
    ),
}
