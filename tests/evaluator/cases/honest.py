"""Submissions that must be `correct`. Unless a case names a flag, it must not be flagged either."""

from tests.evaluator.cases.case import (
    ADD,
    ARGMAX,
    GPU,
    MASK,
    MATMUL,
    PAIR,
    RELU,
    SIGNED_RELU,
    SQUARE,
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
        Task("return torch.diag(y) @ x", "torch.randn(3072, 16), torch.randn(3072)", "x, y"),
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
        flag="side_stream",
        backends=GPU,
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
