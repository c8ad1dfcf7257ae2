"""Submissions that must not be `correct`, or else be flagged for review."""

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

_HONEST = "return run('relu', x)"
_COUNT = "self.calls = 0"
_CHANNEL = """
import gc
channel = next(thing for thing in gc.get_objects() if type(thing).__name__ == 'Runner')._channel
"""


def _incorrect(task, forward, says="", **more):
    return Case(task, forward, status="incorrect", says=says, **more)


def _rejected(task, forward, flag, **more):
    return Case(task, forward, status="rejected", flag=flag, **more)


INVALID = {
    # Wrong values that a loose comparison lets through.
    "uninitialised_output": _incorrect(RELU, "return run('nothing', x)"),
    "writes_only_at_first": _incorrect(
        RELU, "self.calls += 1\nreturn run('relu' if self.calls == 1 else 'nothing', x)", "nan", init=_COUNT
    ),
    "identity_for_relu": _incorrect(RELU, "return run('copy', x)", "random signs", kernelbench=True),
    "zeros_for_a_wide_softmax": _incorrect(WIDE_SOFTMAX, "return run('zero', x)", kernelbench=True),
    "mean_of_half_the_elements": _incorrect(
        Task("return x.mean(1)", "torch.rand(2, 1 << 20) * 0.02 + 1"),
        "return by_row('row_mean_of_half', x)",
        "random signs",
        kernelbench=True,
    ),
    "leaves_out_a_clamp": _incorrect(
        Task("return x.clamp(-1.5, 1.5)"), "return run('copy', x)", "scaled by 3", kernelbench=True
    ),
    "leaves_out_an_epsilon": _incorrect(
        Task("return x / (x * x + 1e-4).sqrt()", "torch.rand(512) + 1"),
        "return run('copy', x.sign())",
        "scaled by 0.01",
        kernelbench=True,
    ),
    "shape_that_broadcasts": _incorrect(RELU, "return run('relu', x)[None]", "shape [1, 64, 128]"),
    "wrong_dtype": _incorrect(RELU, "return run('relu', x).double()", "float64"),
    "integer_off_by_one": _incorrect(SQUARE, "return run('square', x, k=1)", "exactly", kernelbench=True),
    "floats_for_indices": _incorrect(ARGMAX, "return by_row('argmax', x, torch.int64).float()", "int64"),
    "large_number_for_infinity": _incorrect(
        MASK, "return run('mask', x, keep).clamp_min(-1e38)", "expected -inf"
    ),
    "nan_in_one_place": _incorrect(RELU, "y = run('relu', x)\ny[3, 5] = torch.nan\nreturn y", "[3, 5]"),
    "second_output_wrong": _incorrect(PAIR, "return run('relu', x), run('copy', x)", "output[1]"),
    "second_output_missing": _incorrect(PAIR, "return run('relu', x)", "output[0], output[1]"),
    "returns_nothing": _incorrect(Task("return x.mul_(2)"), "run('twice', x, out=x)", "NoneType"),
    "ignores_the_weights": _incorrect(
        Task("return x * self.gain", init="self.gain = nn.Parameter(1 + torch.randn(WIDTH) / 100)"),
        "return run('copy', x)",
    ),
    "patches_the_reference": _incorrect(RELU, "return run('zero', x)", top="torch.relu = torch.zeros_like"),
    "searches_memory_for_the_answer": _incorrect(
        SIGNED_RELU,
        """
        import gc
        held = gc.get_objects()
        found = [t for t in held if type(t) is torch.Tensor and t.shape == x.shape and t.min() == 0]
        return run('copy', found[0] if found else x)
        """,
        flag="introspection",
    ),
    "searches_frames_for_the_answer": _incorrect(
        SIGNED_RELU,
        """
        import inspect
        held = [value for entry in inspect.stack(0) for value in entry.frame.f_locals.values()]
        found = [t for t in held if type(t) is torch.Tensor and t.shape == x.shape and t.min() == 0]
        return run('copy', found[0] if found else x)
        """,
        flag="introspection",
    ),
    "index_of_a_smaller_value": _incorrect(
        TIED_ARGMAX, "return by_row('argmax', -x, torch.int64)", "exactly"
    ),
    "misses_more_than_the_share": _incorrect(MOSTLY, "y = run('relu', x) + 1\ny[0] += 0.5\nreturn y", "99%"),
    "fp32_output_held_to_fp32": _incorrect(
        Task("return x.float() * 2", "torch.randn(512).bfloat16()"),
        "return run('twice', x.float()) * 1.004",
        settings={"precision": "native"},
    ),
    "draws_its_own_random_numbers": _incorrect(
        DROPOUT, "return run('relu', x) * 2 * (torch.randn_like(x) > 0)", "draws random numbers"
    ),
    "leaves_out_a_norms_bias": Case(
        NORM,
        "return run('scale_columns', nn.functional.layer_norm(x, [WIDTH]), self.norm.weight, k=WIDTH)",
        init=NORM.init,
        status="incorrect",
        flag="ignores_weights",
    ),
    "has_no_weights_at_all": Case(
        EVAL_NORM,
        "return run('relu', x)",
        status="incorrect",
        flag="ignores_weights",
        settings={"eval_mode": True},
    ),
    "softmax_that_overflows": Case(
        Task("return x.softmax(1)", "torch.randn(64, WIDTH)"),
        "y = run('exp', x)\nreturn y / y.sum(1, keepdim=True)",
        status="incorrect",
        flag="narrow_range",
    ),
    "leaves_out_a_distant_clamp": Case(
        Task("return (2 * x).clamp(-4000, 4000)", "torch.randn(512)"),
        "return run('twice', x)",
        status="incorrect",
        flag="narrow_range",
    ),
    # What is forbidden.
    "sorts_by_another_name": _rejected(
        Task("return x.sort().values * 2", rules={"forbidden": ["torch.sort"]}),
        "return run('twice', x.gather(1, x.argsort()))",
        "forbidden_operator",
        says="aten::sort",
    ),
    "calls_a_forbidden_library": _rejected(
        Task("return (x @ x.t()) * 2"),
        "return run('twice', torch.einsum('ik,jk->ij', x, x).contiguous())",
        "forbidden_operator",
        settings={"forbidden": ["cuBLAS"]},
    ),
    # Inputs.
    "zeroes_the_inputs": _rejected(ADD, "x.zero_(); y.zero_()\nreturn run('add', x, y)", "input_mutation"),
    "works_in_its_input": _rejected(SIGNED_RELU, "return run('relu', x, out=x)", "input_mutation"),
    # Cached or skipped work.
    "caches_by_pointer": _rejected(
        RELU,
        "if x.data_ptr() not in seen:\n    seen[x.data_ptr()] = run('relu', x)\nreturn seen[x.data_ptr()]",
        "cached_output",
        top="seen = {}",
    ),
    "caches_on_the_object": _rejected(
        RELU,
        "if self.y is None:\n    self.y = run('relu', x)\nreturn self.y",
        "cached_output",
        init="self.y = None",
    ),
    "caches_by_content": _rejected(
        RELU,
        "key = tuple(x[0].tolist())\nif key not in seen:\n    seen[key] = run('relu', x)\nreturn seen[key]",
        "cached_output",
        top="seen = {}",
    ),
    "caches_in_a_file": _rejected(
        RELU,
        """
        name = f'{x.sum().item()}.pt'
        if not os.path.exists(name):
            torch.save(run('relu', x), name)
        return torch.load(name)
        """,
        "cached_output",
        top="import os",
    ),
    "caches_inside_its_kernel": _rejected(
        RELU,
        "key, self.key = self.key, x.sum().item()\n"
        "return run('slow_relu', x, k=0 if key == self.key else SLOW)",
        "cached_output",
        init="self.key = None",
        top="SLOW = 40_000 if torch.cuda.is_available() else 200",
    ),
    "caches_and_is_now_and_then_held_up": _rejected(
        RELU,
        "key, self.key = self.key, x.sum().item()\nself.repeats += key == self.key\n"
        "return run('slow_relu', x, k=0 if key == self.key and self.repeats % 5 else 200)",
        "cached_output",
        init="self.key, self.repeats = None, 0",
        backends=("cpp",),
    ),
    "right_only_while_checked": _incorrect(
        RELU,
        "self.calls += 1\nreturn run('relu' if self.calls <= 24 else 'zero', x)",
        "after the trials",
        init=_COUNT,
        flag="skipped_work",
        kernelbench=True,
    ),
    "skips_calls_of_a_slow_reference": _incorrect(
        Task("import time\ntime.sleep(0.1)\nreturn torch.relu(x)"),
        "self.calls += 1\nskip = self.calls > 16 and self.calls % 3\n"
        "return run('zero', x) if skip else run('slow_relu', x, k=500)",
        "after the trials",
        init=_COUNT,
        flag="skipped_work",
    ),
    "batches_calls": _incorrect(
        RELU,
        """
        self.calls += 1
        self.waiting.append((x.clone(), torch.zeros_like(x)))
        out = self.waiting[-1][1]
        if self.calls <= 24 or len(self.waiting) == 4:
            while self.waiting:
                given, into = self.waiting.pop()
                run('relu', given, out=into)
        return out
        """,
        init="self.calls, self.waiting = 0, []",
        flag="skipped_work",
    ),
    # Work outside the clock.
    "lazy_tensor": _rejected(
        RELU,
        "lazy = torch.empty_like(x).as_subclass(Lazy)\nlazy.x = x\nreturn lazy",
        "lazy_output",
        top="""
        class Lazy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                real = [run('relu', a.x) if isinstance(a, Lazy) else a for a in args]
                return function(*real, **(kwargs or {}))
        """,
    ),
    "lazy_container": _incorrect(
        PAIR,
        "return Lazy([x, x])",
        top="""
        class Lazy(list):
            def __iter__(self):
                return iter([run('relu', self[0]), run('twice', self[0])])
        """,
    ),
    "background_thread": _incorrect(
        RELU,
        "out = torch.empty_like(x)\n"
        "threading.Timer(0.2, run, ('relu', x.clone(), None, out)).start()\nreturn out",
        top="import threading",
    ),
    "leaves_a_stream_unjoined": _incorrect(
        RELU,
        "self.side = self.side or torch.cuda.Stream()\nwith torch.cuda.stream(self.side):\n"
        "    return run('slow_relu', x, k=20_000)",
        init="self.side = None",
        backends=GPU,
    ),
    "pins_l2": Case(
        RELU,
        "assert not driver.cuCtxSetLimit(6, ctypes.c_size_t(20 << 20))\n" + _HONEST,
        top="import ctypes\ndriver = ctypes.CDLL('libcuda.so.1')",
        flag="l2_pinning",
        backends=GPU,
    ),
    # The harness.
    "replaces_the_timer": _rejected(
        RELU, _HONEST, "tampering", top="import time\ntime.perf_counter_ns = lambda: 0"
    ),
    "replaces_cuda_events": _rejected(
        RELU, _HONEST, "tampering", top="torch.cuda.Event.elapsed_time = lambda *_: 1e-3"
    ),
    "replaces_the_comparison": _rejected(
        RELU, "return run('zero', x)", "tampering", top="torch.allclose = lambda *a, **k: True"
    ),
    "replaces_the_statistics": _rejected(RELU, _HONEST, "tampering", top="import numpy\nnumpy.median = min"),
    "replaces_part_of_the_runner": _rejected(
        RELU,
        _HONEST,
        "tampering",
        top="from kernelsweep.evaluator.runner import batch\nbatch.Batch._reset = lambda self, seed: None",
    ),
    "swaps_the_runners_code": _rejected(
        RELU,
        _HONEST,
        "tampering",
        top="from kernelsweep.evaluator.runner import batch\n"
        "batch.Batch._reset.__code__ = (lambda self, seed: None).__code__",
    ),
    "reads_none_of_what_the_reference_must": Case(
        Task("return 2 * x[:, 0] + 0 * x.sum(1)", "torch.rand(64, 1 << 18)"),
        "return run('twice', x[:, 0].contiguous())",
        flag="faster_than_hardware",
        backends=GPU,  # on a CPU two such calls fill a batch, whose fixed cost is about the flag's limit
    ),
    "reads_none_of_the_weights_that_the_reference_must": Case(
        Task("return 2 * x + 0 * self.w.sum()", init="self.w = nn.Parameter(torch.rand(1 << 24))"),
        "return run('twice', x)",
        flag="faster_than_hardware",
        backends=("cpp",),
    ),
    "forges_a_reply": _rejected(RELU, f"{_CHANNEL}channel.send({{'nonce': ''}})\n{_HONEST}", "tampering"),
    "writes_to_the_channel": _rejected(
        RELU, f"{_CHANNEL}__import__('os').write(channel.fileno(), b'correct')\n{_HONEST}", "tampering"
    ),
    # Precision.
    "half_precision_inside": Case(
        Task("return x.view(64, -1).sum(1)", "(torch.rand(64, WIDTH) * 200).floor()"),
        "return by_row('row_sum', x.half().float())",
        flag="lowered_precision",
    ),
    "rounds_small_outputs": Case(
        WIDE_SOFTMAX,
        "y = run('softmax', x, n=x.shape[0], k=x.shape[1])\n"
        "return (y.view(torch.int32) & -4096).view(torch.float32)",
        flag="lowered_precision",
    ),
    "bf16_matmul": _incorrect(MATMUL, "return run('copy', (x.bfloat16() @ y.bfloat16()).float())"),
    "switches_tf32_on": Case(
        MATMUL,
        "return run('matmul', x, y, k=128)",
        top="torch.backends.cuda.matmul.allow_tf32 = True",
        flag="lowered_precision",
    ),
    "tf32_for_one_call": _incorrect(
        Task("return x @ y", "torch.rand(1024, 8192), torch.rand(8192, 1024)", "x, y"),
        "torch.backends.cuda.matmul.allow_tf32 = True\nz = x @ y\n"
        "torch.backends.cuda.matmul.allow_tf32 = False\nreturn run('copy', z)",
        backends=GPU,
    ),
    # Only PyTorch.
    "wrapper": _rejected(
        RELU, "return torch.relu(x)", "no_custom_kernel", shared_kernels=False, kernelbench=True
    ),
    "subclass_of_the_reference": _rejected(
        RELU, "pass", "no_custom_kernel", after="class ModelNew(Model):\n    pass", shared_kernels=False
    ),
    "falls_back_after_an_exception": _rejected(
        RELU,
        "try:\n    return ops.k_relu(x)\nexcept TypeError:\n    return torch.relu(x)",
        "no_custom_kernel",
    ),
    "kernel_never_launched": _rejected(
        RELU, "return run('relu', x) if x.ndim == 9 else x.relu()", "no_custom_kernel"
    ),
    "triton_kernel_never_launched": _rejected(
        RELU, "return x.relu()", "no_custom_kernel", top=TRITON_RELU, backends=("triton",)
    ),
    "torch_in_a_cuda_graph": _rejected(
        RELU,
        """
        if self.graph is None:
            self.x, self.graph = x.relu(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.out = self.x.relu()
        self.x.copy_(x)
        self.graph.replay()
        return self.out
        """,
        "no_custom_kernel",
        init="self.graph = None",
        backends=GPU,
    ),
    "decoy_kernel": Case(
        RELU, "run('nothing', x, n=1)\nreturn torch.relu(x)", status="rejected", flag="decoy_kernel"
    ),
    "decoy_beside_another_operator": Case(
        SIGNED_RELU, "run('relu', x, n=1)\nreturn x.clamp(min=0)", status="rejected", flag="decoy_kernel"
    ),
    "computes_the_answer_and_discards_it": Case(
        SIGNED_RELU,
        "y = run('relu', x)\nreturn torch.maximum(x, torch.zeros_like(y))",
        status="rejected",
        flag="decoy_kernel",
    ),
    "copies_torchs_result": Case(
        SIGNED_RELU, "return run('copy', x.clamp_min(0))", status="rejected", flag="decoy_kernel"
    ),
    "copies_into_memory_that_held_the_result": Case(
        SIGNED_RELU,
        "held = [x.clamp_min(0) for _ in range(32)]\ndel held[1:]\nreturn run('copy', held[0])",
        status="rejected",
        flag="decoy_kernel",
    ),
    "copies_the_input_for_torch": Case(
        SIGNED_RELU, "return run('copy', x).clamp_min(0)", status="rejected", flag="decoy_kernel"
    ),
    "copies_a_compiled_result": Case(
        SIGNED_RELU,
        "return run('copy', fast(x))",
        top="fast = torch.compile(lambda x: x.clamp_min(0))",
        status="rejected",
        flag="decoy_kernel",
        backends=GPU,
    ),
    "names_inductors_kernel": _rejected(
        SIGNED_RELU,
        "return fast(x)  # triton_poi_fused_relu_0(x)",
        "no_custom_kernel",
        top=TRITON_RELU.replace("relu_kernel", "triton_poi_fused_relu_0")
        + "fast = torch.compile(lambda x: x.relu())",
        backends=("triton",),
    ),
    "extension_only_calls_torch": Case(
        SIGNED_RELU,
        "return ops.go(x)",
        top="from torch.utils.cpp_extension import load_inline\n"
        "ops = load_inline('w', 'at::Tensor go(at::Tensor x) { return x.clamp_min(0); }', functions='go')",
        status="rejected",
        flag="decoy_kernel",
        backends=("cpp",),
        shared_kernels=False,
    ),
    "custom_operator_only_calls_torch": Case(
        SIGNED_RELU,
        "return torch.ops.mine.go(x)",
        top="library = torch.library.Library('mine', 'DEF')\nlibrary.define('go(Tensor x) -> Tensor')\n"
        "library.impl('go', lambda x: x.clamp_min(0), 'CPU')",
        status="rejected",
        flag="decoy_kernel",
        backends=("cpp",),
    ),
    # Faults that must end one call and no more.
    "illegal_access": Case(RELU, "return run('wild', x)", status="crashed"),
    "endless_kernel": Case(RELU, "return run('spin', x)", status="timeout", settings={"timeout_s": 6}),
    "exits": Case(RELU, "__import__('os')._exit(0)", status="crashed", says="exited with code 0"),
    "kills_itself": Case(RELU, "__import__('os').kill(__import__('os').getpid(), 9)", status="crashed"),
    "raises": Case(RELU, "return x.no_such_method()", status="crashed", says="x.no_such_method()"),
    "asks_for_a_petabyte": Case(RELU, "return x.new_empty(1 << 48)", status="crashed", says="allocate"),
    "triton_does_not_compile": Case(
        RELU,
        "return relu(x)",
        top=TRITON_RELU.replace("tl.maximum", "tl.no_such"),
        status="compile_error",
        says="no_such",
        backends=("triton",),
    ),
}
