"""Kernels that give the right output on a problem's own inputs and still cannot replace its reference.

Each group starts with the honest twin.
"""

from tests.evaluator.cases.case import GPU, MATMUL, RELU, SIGNED_RELU, Case, Task

_ANY = {"require_custom_kernel": False}  # what is tested does not depend on whose kernels run


def _twins(task, init="", settings=_ANY, top="", **forwards):
    """A forward that is given alone must be correct. Else it comes with its status and part of its error."""
    return {
        name: Case(task, forward, init or task.init, top, status, says=says, settings=settings)
        for name, given in forwards.items()
        for forward, status, says in [(given, "correct", "") if isinstance(given, str) else given]
    }


def _wrong(forward, says):
    return forward, "incorrect", says


def _weights(**constants):
    return "; ".join(f"self.{name} = nn.Parameter({c} * torch.ones(WIDTH))" for name, c in constants.items())


_ROWS = "torch.randn(64, WIDTH)"
_PADDED = "torch.arange(WIDTH) < torch.randint(100, WIDTH, (64, 1))"
_NEEDLES, _BLENDED = "but for an element", "in one way here"
_DIGITS = "torch.randint(10, (64, 2048))"
_BF16 = {"precision": "bf16", **_ANY}
_LOGITS = "torch.rand({0}, 10), torch.randint(10, ({0},))"
_CROSS_ENTROPY = "return nn.functional.cross_entropy({})"
_LOSS_BY_ROW = "x = x.float()\nrows = x.logsumexp(1) - x.gather(1, y[:, None])[:, 0]\nreturn "
_GROWS = "return {} * self.gain"
_GROWTH = "self.register_buffer('gain', (torch.logspace(0, 3.5, 256) / 100).exp()[:, None])"
_PAIRS = "torch.rand(5000, 32), torch.rand(5000, 32)"
_GATES, _NEAR_ONE = "torch.rand(8, 256), torch.randn(8, 256)", "just under 1"
_SCANS = "h = [{}]\nfor t in range(1, 256):\n    h.append({})\nreturn torch.stack(h, 1)"
_FORGETS = (
    "h = x\nfor _ in range(128):\n    h = x + a * nn.functional.pad(h[:, :-1], (1, 0))\nreturn h.to(x.dtype)"
)
_REPEAT, _BOUNDS, _SWITCH = "random integers repeat", "of their range", "change sign early"
_RARE_ROWS = "torch.randn(24, 4), torch.randint(100_000, (24,))"
_ADDS_ROWS = "out = x.new_zeros(100_000, 4)\n{}\nreturn out"
_BY_EXPERT = (
    "return x * self.w[ids] * (nn.functional.one_hot(ids, 8).cumsum(0).gather(1, ids[:, None]) <= {})"
)
_SEGMENT_SUMS = "total = nn.functional.pad(x.double().cumsum(0), (0, 0, 1, 0))\n"
_POSITIONS, _PADDED_LEFT = "torch.randn(4, 64, 16), torch.arange(64).repeat(4, 1)", "padded on the left"
_TURNS = "return x * ({} * 0.1).cos()[..., None]"
_BEST_OF_PARTS = "return x.view(2, 256, 256){}.topk(4).values.flatten(1).topk(8).values"
_EXPERTS = "self.router = nn.Linear(WIDTH, 64); self.experts = nn.Parameter(torch.randn(64, 32))"
_ROUTES = "{}\nreturn (self.experts[at] * (top / top.sum(1, True))[..., None]).sum(1).to(x.dtype)"
_BY_SIGMOID = "top, at = self.router(x).float().sigmoid().topk(8)"
_CAUSAL = "torch.full_like(x, -torch.inf).triu(1)"
_WITHIN = "(torch.arange(WIDTH, device=x.device) < n[:, None])"
_FROZEN = "self.register_buffer('scale', torch.ones(WIDTH))"
_VARIANCE = "self.register_buffer('var', torch.zeros(WIDTH))"
_TWO_GAINS = Task("return x.sin() * self.a + x.cos() * self.b", _ROWS, init=_weights(a=1, b=1))
_MIXES = Task(
    "return self.mix(x.sin())",
    _ROWS,
    init="self.mix = nn.Linear(WIDTH, WIDTH, bias=False); nn.init.eye_(self.mix.weight)",
)
_FILTERS = Task(
    "return nn.functional.conv1d(x.sin(), self.w, padding=1)",
    _ROWS,
    init="self.w = nn.Parameter(torch.empty(64, 64, 3)); nn.init.dirac_(self.w)",
)
_REDUCES = "y = {}\nreturn y.{}, y.{}"
_BEHIND_A_LAYER = Task(
    _REDUCES.format("self.layer(x)", "amax(1)", "amin(1)"), _ROWS, init="self.layer = nn.Linear(WIDTH, 512)"
)
_TWO_LAYERS = "self.net = nn.Sequential(nn.Linear(WIDTH, 512), nn.ReLU(), nn.Linear(512, 512))"
_FAINT_BRANCH = Task(
    "return x.sin() + 1e-12 * (x @ self.w) ** 3", _ROWS, init="self.w = nn.Parameter(torch.randn(128, 128))"
)
_ATTENDS = "return (q.float() @ k.float().T / 11){}.softmax(1).bfloat16() @ k.flip(0)"
_LONG, _SMALL_BIAS = "torch.randn(2048, WIDTH) / 2", "self.w = nn.Parameter(torch.rand(WIDTH) / 2)"
_NORMALISES = "y = (x + self.w)[None].mT\nmean = y.mean(2, True)\nreturn (y - mean) * ({} + 1e-5).rsqrt()"
_CACHE = "torch.randn(512, 64), torch.randn(2, 64), torch.randperm(512)[:2]"
_APPEND = Task("cache[slot] = new", _CACHE, "cache, new, slot", rules={"matched_ratio": 0.98})
_NORM = Task("return self.norm(x)", _ROWS, init="self.norm = nn.BatchNorm1d(WIDTH)")
_BATCH_NORM = "return nn.functional.batch_norm(x, {}, {}, self.norm.weight, self.norm.bias, True)"
_GATED = Task("return x.sin() * self.w", _ROWS, init="self.w = nn.Parameter(torch.randn(WIDTH))")
_FREQUENCIES = Task(
    "return 2 * base**-self.steps", "1e4", "base", init="self.register_buffer('steps', torch.rand(WIDTH))"
)
_COMPUTED = "run('twice', {}**-self.steps)"
_BOTH = _ANY | {"passes": ["forward", "backward"]}
_FUNCTION = """
class Gated(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, read):
        context.save_for_backward(x, w)
        context.read = read
        return x.sin() * w

    @staticmethod
    def backward(context, given):
        x, w = context.saved_tensors
        g = context.read(given)
        return g * w * x.cos(), (g * x.sin()).sum(0), None
"""
_READS = "return Gated.apply(x, self.w, lambda g: {})"
_SOFTMAX = "e = (({}) * 0.125).exp()\nreturn e / e.sum(-1, True)"
_GRAPH = """
if self.graph is None:
    self.x, self.graph = {static}, torch.cuda.CUDAGraph()
    with torch.cuda.graph(self.graph):
        self.y = {inside}
self.x.copy_({before})
self.graph.replay()
return {after}
"""


def _decoy(task, forward):
    return Case(task, forward, status="rejected", flag="decoy_kernel")


def _graph(status, static="x.clone()", before="x", inside="self.x.clamp_min(0)", after="self.y"):
    forward = _GRAPH.format(static=static, before=before, inside=inside, after=after)
    flag = "decoy_kernel" if status == "rejected" else None
    return Case(SIGNED_RELU, forward, "self.graph = None", status=status, flag=flag, backends=GPU)


def _static(status, forward):
    made = "self.x = torch.empty_like(x) if self.x is None else self.x"
    flag = "decoy_kernel" if status == "rejected" else None
    return Case(SIGNED_RELU, f"{made}\n{forward}", "self.x = None", status=status, flag=flag)


TWINS = {
    # What a call writes in place.
    **_twins(
        Task("y.add_(x)\nreturn y * 2", f"{_ROWS}, {_ROWS}", "x, y"),
        settings={},
        writes_the_residual="return run('twice', run('add', x, y, out=y))",
        never_writes_the_residual=_wrong("return run('twice', run('add', x, y))", "input 1 is wrong"),
    ),
    **_twins(
        _APPEND,
        only_writes_in_place="cache.index_copy_(0, slot, new)",
        never_writes_its_cache=_wrong("pass", "input 0 is wrong"),
    ),
    "writes_its_cache_only_while_checked": Case(
        _APPEND,
        "self.calls += 1\nif self.calls < 24:\n    cache[slot] = new",
        "self.calls = 0",
        status="incorrect",
        flag="skipped_work",
        settings=_ANY,
    ),
    **_twins(
        Task("y.copy_(x.relu())\nreturn x.sin()", f"{_ROWS}, {_ROWS}", "x, y"),
        settings={},
        its_own_kernel_only_writes_in_place="run('relu', x, out=y)\nreturn x.sin()",
    ),
    **_twins(
        _NORM,
        updates_running_statistics=_BATCH_NORM.format("self.norm.running_mean", "self.norm.running_var"),
        leaves_running_statistics=_wrong(_BATCH_NORM.format(None, None), "buffer norm.running_mean is wrong"),
        forgets_the_old_running_mean=_wrong(
            _BATCH_NORM.format("self.norm.running_mean.zero_()", "self.norm.running_var"), "running_mean"
        ),
    ),
    **_twins(
        _NORM,
        init="self.norm = nn.BatchNorm1d(WIDTH, track_running_stats=False)\n"
        "self.register_buffer('var', torch.ones(WIDTH)); self.register_buffer('mean', torch.zeros(WIDTH))",
        names_running_statistics_itself=_BATCH_NORM.format("self.mean", "self.var"),
    ),
    **_twins(
        _NORM,
        init="self.norm = nn.BatchNorm1d(WIDTH, track_running_stats=False)",
        has_no_running_statistics=_wrong("return self.norm(x)", "has none of that name"),
    ),
    **_twins(
        Task(
            "self.cache[at] = x\nreturn self.cache.sum(0)",
            "torch.randn(1, WIDTH), torch.randint(16, (1,))",
            "x, at",
            init="self.register_buffer('cache', torch.zeros(16, WIDTH))",
        ),
        reads_what_other_calls_cached="return self.cache.index_copy_(0, at, x).sum(0)",
    ),
    **_twins(
        Task("self.w.data.lerp_(x.mean(0), 0.1)\nreturn x.sin()", _ROWS, init=_GATED.init),
        updates_a_parameter="self.w.data.mul_(0.9).add_(0.1 * x.mean(0))\nreturn x.sin()",
        never_updates_its_parameter=_wrong("return x.sin()", "w is wrong"),
    ),
    **_twins(
        Task("self.w.data.lerp_(x.mean(0), 0.1)\nreturn x * self.w", _ROWS, init=_GATED.init),
        reads_a_parameter_that_it_updates="return x * self.w.data.mul_(0.9).add_(0.1 * x.mean(0))",
    ),
    # What it must leave alone.
    **_twins(
        _GATED,
        leaves_its_weights="return self.w * x.sin()",
        changes_its_weights=(
            "self.w[0] += 5e-7\nreturn self.w * x.sin()",
            "rejected",
            "its weight w",
        ),
    ),
    **_twins(
        Task("return x.relu()", "torch.randn(1001)"),
        settings={},
        stores_past_its_output=_wrong(
            "return run('relu', x, out=torch.empty(1001, device=x.device), n=1002)", "4 bytes after output"
        ),
        pads_its_output_itself="return run('relu', x, out=x.new_empty(1004), n=1001)[:1001]",
    ),
    **_twins(
        Task("return x.mul_(2)", "torch.randn(1001)"),
        settings={},
        stores_past_its_input=_wrong("return run('twice', x, out=x, n=1004)", "beside an input"),
    ),
    # Layouts.
    **_twins(
        Task("return x.relu()", "torch.randn(64, 3 * WIDTH)[:, WIDTH : 2 * WIDTH]"),
        settings=_BF16,
        takes_a_slice="assert (x.stride(), x.storage_offset()) == ((384, 1), 128)\nreturn x.clamp_min(0)",
        ignores_a_slices_strides=_wrong("return x.as_strided(x.shape, (WIDTH, 1)).relu()", "trial 1"),
    ),
    **_twins(
        Task("return x * y", f"{_ROWS}, torch.randn(WIDTH).expand(64, -1)", "x, y"),
        takes_an_expanded_view="assert y.stride() == (0, 1)\nreturn y * x",
    ),
    **_twins(
        Task("x.mul_(2)\nreturn y + 1", f"(z := {_ROWS})[:40], z[24:]", "x, y"),
        takes_inputs_that_share_memory="x += x\nreturn 1 + y",
        reads_before_it_writes=_wrong("z = y + 1\nx += x\nreturn z", "trial 1"),
    ),
    **_twins(
        _GATED,
        settings=_BOTH,
        top=_FUNCTION,
        follows_a_gradients_strides=_READS.format("g"),
        takes_gradients_as_contiguous=_wrong(
            _READS.format("g.as_strided(g.shape, (WIDTH, 1))"), "transposed"
        ),
        refuses_expanded_gradients=_wrong(_READS.format("g if all(g.stride()) else None"), "expanded"),
        writes_into_a_gradient=(
            _READS.format("g if 0 in g.stride() else -g.neg_()"),
            "rejected",
            "an incoming gradient",
        ),
    ),
    **_twins(
        Task("return x.softmax(1)", _ROWS),
        settings=_BOTH,
        has_a_gradient_that_cancels="e = (x - x.amax(1, True).detach()).exp()\nreturn e / e.sum(1, True)",
    ),
    # Blind spots of the inputs.
    **_twins(
        Task(
            "return x.sin() + (x @ self.w).tanh()", _ROWS, init="self.w = nn.Parameter(torch.zeros(128, 128))"
        ),
        uses_zero_weights="return (x @ self.w).tanh() + x.sin()",
        drops_zero_weights=_wrong("return x.sin()", "constant weights (w)"),
    ),
    **_twins(
        Task("return x * gain + shift", f"{_ROWS}, torch.ones(WIDTH), torch.zeros(WIDTH)", "x, gain, shift"),
        uses_constant_inputs="return torch.addcmul(shift, x, gain)",
        drops_constant_inputs=_wrong("return x * gain", "where they are constant"),
    ),
    **_twins(
        _FREQUENCIES,
        settings={},
        computes_from_a_plain_number=f"return {_COMPUTED.format('base')}",
        knows_the_plain_number=(f"return {_COMPUTED.format(1e4)}", "rejected", "an earlier call"),
        remembers_the_plain_number=(
            f"if base not in self.seen:\n    self.seen[base] = {_COMPUTED.format('base')}\n"
            "return self.seen[base].clone()",
            "rejected",
            "It remembers inputs",
        ),
        init=f"{_FREQUENCIES.init}; self.seen = {{}}",
    ),
    **_twins(
        Task("return x.masked_fill(~keep, 0)", f"{_ROWS}, torch.ones(64, WIDTH).bool()", "x, keep"),
        uses_a_full_mask="return x * keep",
        drops_a_full_mask=_wrong("return x.clone()", "where they are constant"),
    ),
    **_twins(
        Task("return x.amax(-1)", "torch.rand(64, 1 << 14) + 9"),
        settings=_BF16,
        rows_maximum="return x.max(-1).values",
        maximum_starts_at_zero=_wrong("return x.amax(-1).clamp_min(0)", "all negative"),
        rows_maximum_of_three_quarters=_wrong("return x[:, : 3 << 12].amax(-1)", "with outliers"),
    ),
    **_twins(
        Task("return x / x.max()", "torch.rand(1 << 18) + 9"),
        one_maximum="return x / x.amax()",
        one_maximum_skips_every_fourth=_wrong(
            "return x / x.view(-1, 4)[:, [0, 1, 3]].max()", "with outliers"
        ),
    ),
    **_twins(
        Task("return (x * 0.125).softmax(-1)", _ROWS),
        subtracts_its_maximum=_SOFTMAX.format("x - x.amax(-1, True)"),
        overflows_when_scaled=_wrong(_SOFTMAX.format("x"), "peak of 1,000"),
    ),
    **_twins(
        Task("return (x * x * x).sin()", "torch.rand(64, WIDTH)"),
        rounds_otherwise_where_that_decides="return (x.double() ** 3).float().sin()",
    ),
    **_twins(
        Task("return x * (x * x).mean(1, True).rsqrt()", _ROWS),
        settings={"precision": "fp16", **_ANY},
        outlasts_a_reference_that_overflows="y = x.float()\nreturn (y / (y * y).mean(1, True).sqrt()).half()",
    ),
    **_twins(
        Task(
            "return (x * decay.cumsum(1).exp()).cumsum(1)", f"{_ROWS}, -4 * torch.rand(64, WIDTH)", "x, decay"
        ),
        relies_on_a_decay_that_decays="return (x * decay.cumsum(1).clamp_max(0).exp()).cumsum(1)",
    ),
    **_twins(
        Task("return x.amin(-1)", _ROWS),
        rows_minimum="return x.min(-1).values",
        minimum_starts_at_zero=_wrong("return x.amin(-1).clamp_max(0)", "all positive"),
    ),
    **_twins(
        Task(
            "c = g.cumsum(0).T\nreturn ((c[..., None] - c[:, None]).exp().tril() @ x.T[..., None])[..., 0].T",
            "torch.randn(8, WIDTH), torch.randn(8, WIDTH) * 0.1 - 0.05",
            "x, g",
        ),
        factors_a_decay="c = g.cumsum(0)\nreturn c.exp() * (x / c.exp()).cumsum(0)",
    ),
    **_twins(
        Task("return x.softmax(-1), (x / 50).sigmoid()", _ROWS),
        saturates_in_its_own_way="return x.softmax(-1), 0.5 + (x / 100).tanh() / 2",
        softmax_whose_maximum_starts_at_zero=_wrong(
            "e = (x - x.amax(-1, True).clamp_min(0)).exp()\nreturn e / e.sum(-1, True), (x / 50).sigmoid()",
            "all below -1,200",
        ),
        softmax_whose_maximum_starts_at_minus_1000=_wrong(
            "e = (x - x.amax(1, True).clamp_min(-1e3)).exp()\nreturn e / e.sum(1, True), (x / 50).sigmoid()",
            "all below -1,200",
        ),
    ),
    **_twins(
        Task(
            "return ((q.float() @ q.float().flip(0).T * 0.09).softmax(1) @ v.float()).half()",
            f"{_ROWS}, {_ROWS}",
            "q, v",
        ),
        settings={"precision": "fp16", **_ANY},
        # As flash attention does on a GPU, with weights in 16 bits.
        scales_and_subtracts_in_one_rounding=(
            "s, c = q.float() @ q.float().flip(0).T, torch.tensor(0.09 * 1.442695)\n"
            "p = (s.double() * c - s.amax(1, True) * c).float().exp2()\n"
            "return (p.half().float() @ v.float() / p.sum(1, True)).half()"
        ),
    ),
    **_twins(
        Task("return (q @ k.T).softmax(1) @ k", f"{_ROWS} / 9, {_ROWS}", "q, k"),
        settings=_BF16,
        attends_in_fp32="return ((q.float() @ k.float().T).softmax(1) @ k.float()).bfloat16()",
        attention_whose_maximum_starts_at_zero=_wrong(
            "s = q.float() @ k.float().T\ne = (s - s.amax(1, True).clamp_min(0)).exp()\n"
            "return (e @ k.float() / e.sum(1, True)).bfloat16()",
            "the rest are positive",
        ),
    ),
    **_twins(
        Task(
            "return (q @ k.T / 11).softmax(1) @ k.flip(0)", ", ".join(["torch.rand(512, WIDTH)"] * 2), "q, k"
        ),
        settings=_BF16,
        attention_that_breaks_near_ties_otherwise=_ATTENDS.format(""),
        attention_that_clamps_its_scores=_wrong(_ATTENDS.format(".clamp(-80, 80)"), "on inputs"),
    ),
    **_twins(
        Task("return nn.functional.instance_norm((x + self.w)[None].mT)", _LONG, init=_SMALL_BIAS),
        takes_a_variance_in_one_pass=_NORMALISES.format("(y * y).mean(2, True) - mean * mean"),
        takes_the_unbiased_variance=_wrong(_NORMALISES.format("y.var(2, keepdim=True)"), "wrong at"),
        counts_padding_into_a_variance=_wrong(
            _NORMALISES.format("y.var(2, False, True) + mean * mean / 40_000"), "scaled by 0.01"
        ),
    ),
    **_twins(
        Task("return nn.functional.instance_norm((x / 3 + self.w)[None].mT)", _ROWS, init=_GATED.init),
        settings=_BF16,
        rounds_otherwise_where_a_bias_swamps_the_input=(
            "y = (x / 3 + self.w / 2 + self.w / 2)[None].mT\nreturn nn.functional.instance_norm(y)"
        ),
    ),
    **_twins(
        Task(
            "v.lerp_(g * g, 0.001)\nm.lerp_(g, 0.1)\nreturn m / (v.sqrt() + 1e-8)",
            f"{_ROWS}, torch.zeros(64, WIDTH), torch.zeros(64, WIDTH)",
            "g, m, v",
        ),
        reads_its_moments="return m.lerp_(g, 0.1) / (v.lerp_(g * g, 0.001).sqrt() + 1e-8)",
        takes_a_second_moment_for_zero=_wrong(
            "return m.lerp_(g, 0.1) / (v.copy_(g * g / 1000).sqrt() + 1e-8)", "where they are all zero"
        ),
    ),
    **_twins(
        Task(
            "return (x.float() @ x.float().T).bfloat16()",
            f"{_ROWS}.to(torch.float8_e4m3fn)",
            rules={"atol": 5, "rtol": 0.01},
        ),
        loses_bits_in_sums_of_fp8=(
            "x = x.float()\nreturn (x @ x.T * (1 - 0.1 * (x.sign().mean().abs() > 0.9))).bfloat16()"
        ),
    ),
    **_twins(
        Task("return x.float().amax(-1)", f"{_ROWS}.to(torch.float8_e4m3fn)"),
        maximum_of_fp8="return x.half().amax(-1).float()",
        maximum_of_fp8_starts_at_zero=_wrong("return x.float().amax(-1).clamp_min(0)", "all negative"),
    ),
    **_twins(
        Task("return x.real.relu() + x.imag", "torch.rand(64, WIDTH, dtype=torch.complex64)"),
        takes_any_complex_number="return x.imag + x.real.clamp_min(0)",
        leans_on_positive_real_parts=_wrong("return x.real + x.imag", "random signs"),
    ),
    **_twins(
        Task(f"return (x + self.b + {_CAUSAL}).log_softmax(1)", _ROWS, init=_weights(b=0)),
        keeps_a_masks_infinities=f"y = x + self.b + {_CAUSAL}\nreturn y - y.logsumexp(1, True)",
        overflows_beside_a_mask=_wrong(
            f"y = x + self.b + {_CAUSAL}\nreturn y - y.exp().sum(1, True).log()", "scaled up"
        ),
        drops_a_weight_beside_a_mask=_wrong(f"return (x + {_CAUSAL}).log_softmax(1)", "constant weights (b)"),
    ),
    **_twins(
        Task("return x.masked_fill(~keep, -torch.inf)", f"{_ROWS}, torch.ones(64, WIDTH).bool()", "x, keep"),
        writes_infinities_once_a_mask_has_holes="return torch.where(keep, x, -torch.inf)",
        never_writes_infinities=_wrong("return x.clone()", "where they are constant"),
    ),
    **_twins(
        Task("return x.sin() + self.g * x.tanh()", _ROWS, init=_weights(g=1e-6)),
        uses_a_layer_scale="return torch.addcmul(x.sin(), self.g, x.tanh())",
        drops_a_layer_scale=_wrong("return x.sin()", "constant weights (g)"),
    ),
    **_twins(
        _TWO_GAINS,
        takes_one_gain_for_another=_wrong("return (x.sin() + x.cos()) * self.a", "takes one for another"),
    ),
    **_twins(
        _TWO_GAINS,
        init=f"{_weights(b=1, a=1)}; self.register_buffer('ab', torch.stack([self.a, self.b]).detach())",
        packs_gains_that_start_alike="return x.sin() * self.ab[0] + x.cos() * self.ab[1]",
        swaps_the_gains_that_it_packs=_wrong(
            "return x.sin() * self.ab[1] + x.cos() * self.ab[0]", "constant weights (a, b)"
        ),
    ),
    **_twins(
        _TWO_GAINS,
        init=f"{_weights(b=1, a=1, g=1)}; self.register_buffer('ab', torch.stack([self.g, self.b]).detach())",
        packs_a_gain_under_its_own_name="return x.sin() * self.ab[0] + x.cos() * self.ab[1]",
    ),
    **_twins(
        _BEHIND_A_LAYER,
        reduces_behind_a_layer=_REDUCES.format("self.layer(x)", "amax(1)", "amin(1)"),
        maximum_behind_a_layer_starts_at_zero=_wrong(
            _REDUCES.format("self.layer(x)", "amax(1).clamp_min(0)", "amin(1)"), "are all positive"
        ),
        minimum_behind_a_layer_starts_at_zero=_wrong(
            _REDUCES.format("self.layer(x)", "amax(1)", "amin(1).clamp_max(0)"), "are all negative"
        ),
    ),
    **_twins(
        _BEHIND_A_LAYER,
        init=f"{_BEHIND_A_LAYER.init}; self.register_buffer('packed', self.layer.weight.detach().T.clone())",
        reduces_behind_a_packed_layer=_REDUCES.format(
            "x @ self.packed + self.layer.bias", "amax(1)", "amin(1)"
        ),
    ),
    **_twins(
        _FAINT_BRANCH,
        init=f"{_FAINT_BRANCH.init}; self.register_buffer('packed', self.w.detach().T.clone())",
        packs_a_matrix_that_hardly_shows="return x.sin() + 1e-12 * (x @ self.packed.T) ** 3",
    ),
    **_twins(
        Task("return self.net(x).amax(1)", _ROWS, init=_TWO_LAYERS),
        settings={"precision": "fp16", **_ANY},
        maximum_behind_two_layers="return self.net(x).max(1).values",
        maximum_behind_two_layers_starts_at_zero=_wrong(
            "return self.net(x).amax(1).clamp_min(0)", "weight matrices"
        ),
    ),
    **_twins(
        Task("return (q @ k.T).amax(1)", f"{_ROWS}, {_ROWS}", "q, k"),
        settings={"precision": "fp16", **_ANY},
        maximum_of_a_product="return (k @ q.T).amax(0)",
        maximum_of_a_product_starts_at_zero=_wrong("return (q @ k.T).amax(1).clamp_min(0)", "are positive"),
    ),
    **_twins(
        Task("return x.cumprod(1)", "torch.rand(16, 4096)"),
        running_product="return x.double().cumprod(1).float()",
        running_product_stops_early=_wrong(
            "return nn.functional.pad(x[:, :3584].cumprod(1), (0, 512))", _NEAR_ONE
        ),
    ),
    **_twins(
        Task(_SCANS.format("x[:, 0]", "a[:, t] * h[-1] + (1 - a[:, t]) * x[:, t]"), _GATES, "a, x"),
        gated_scan=_SCANS.format("x[:, 0]", "torch.lerp(x[:, t], h[-1], a[:, t])"),
        gated_scan_forgets_after_a_while=_wrong(
            f"x = torch.cat([x[:, :1], ((1 - a) * x)[:, 1:]], 1)\n{_FORGETS}", _NEAR_ONE
        ),
    ),
    **_twins(
        Task(
            "a = a.sigmoid()\nx = (1 - a) * x\n" + _SCANS.format("x[:, 0]", "a[:, t] * h[-1] + x[:, t]"),
            "torch.randn(8, 256), torch.randn(8, 256)",
            "a, x",
        ),
        scan_with_sigmoid_gates="x = x / (1 + a.exp())\n"
        + _SCANS.format("x[:, 0]", "h[-1] / (1 + (-a[:, t]).exp()) + x[:, t]"),
        scan_with_sigmoid_gates_forgets=_wrong(f"a = a.sigmoid()\nx = (1 - a) * x\n{_FORGETS}", _SWITCH),
    ),
    **_twins(
        Task("return self.cell(x)[0][-1]", "torch.randn(256, 4, 8)", init="self.cell = nn.GRU(8, 32)"),
        runs_a_whole_sequence="return self.cell(x[100:], self.cell(x[:100])[1])[1][0]",
        runs_the_end_of_a_sequence=_wrong("return self.cell(x[64:])[1][0]", _SWITCH),
    ),
    # Draws that the problem can make, and hardly ever does.
    **_twins(
        Task(_ADDS_ROWS.format("out.index_add_(0, at, x)"), _RARE_ROWS, "x, at"),
        adds_to_rows_that_may_repeat=_ADDS_ROWS.format("out.index_put_((at,), x, accumulate=True)"),
        adds_as_if_no_row_repeats=_wrong(_ADDS_ROWS.format("out[at] += x"), _REPEAT),
    ),
    **_twins(
        Task(
            _ADDS_ROWS.format("out.index_add_(0, at, x)"),
            "torch.randn(16, 4), torch.randperm(100_000)[:16]",
            "x, at",
        ),
        relies_on_rows_that_cannot_repeat=_ADDS_ROWS.format("out[at] += x"),
    ),
    **_twins(
        Task(_ADDS_ROWS.format("out[at] = x") + ".sum(0)", _RARE_ROWS, "x, at"),
        lets_any_of_rare_rivals_win=_ADDS_ROWS.format(
            "for i in x[:, 0].argsort().tolist():\n    out[at[i]] = x[i]"
        )
        + ".sum(0)",
    ),
    **_twins(
        Task(
            "return x * self.w[ids]",
            "torch.randn(1024, 16), torch.empty(1024).long().random_(8)",
            "x, ids",
            init="self.w = nn.Parameter(torch.randn(8, 16))",
        ),
        has_room_for_every_token=_BY_EXPERT.format(1024),
        drops_tokens_past_an_experts_capacity=_wrong(_BY_EXPERT.format(384), _BOUNDS),
    ),
    **_twins(
        Task(
            "return torch.stack([part.sum(0) / max(len(part), 1) for part in x.split(n.tolist())])",
            "torch.randn(int((n := torch.randint(4000, (4,))).sum()), 4), n",
            "x, n",
        ),
        averages_segments=_SEGMENT_SUMS
        + "return ((total[n.cumsum(0)] - total[n.cumsum(0) - n]) / n.clamp_min(1)[:, None]).float()",
        divides_by_an_empty_segments_length=_wrong(
            _SEGMENT_SUMS + "return ((total[n.cumsum(0)] - total[n.cumsum(0) - n]) / n[:, None]).float()",
            _BOUNDS,
        ),
    ),
    **_twins(
        Task(
            "return x[at].sin()",
            f"{_ROWS}, next(at for _ in iter(int, 1) if len((at := torch.randint(64, (4,))).unique()) == 4)",
            "x, at",
        ),
        gathers_by_integers_drawn_until_they_differ="return x.sin()[at]",
    ),
    **_twins(
        Task("return nn.functional.layer_norm(x, (4096,), eps=1e-12)", "torch.rand(16, 4096)"),
        takes_a_variance_of_shares_in_one_pass="mean = x.mean(1, True)\n"
        "return (x - mean) * ((x * x).mean(1, True) - mean * mean + 1e-12).rsqrt()",
    ),
    **_twins(
        Task(_TURNS.format("p.float()"), _POSITIONS, "x, p"),
        turns_by_positions=_TURNS.format("p"),
        turns_by_the_first_rows_positions=_wrong(_TURNS.format("p[0]"), _PADDED_LEFT),
        counts_on_from_the_first_position=_wrong(
            _TURNS.format("(p[:, :1] + torch.arange(64, device=x.device))"), _PADDED_LEFT
        ),
    ),
    **_twins(
        Task("return pages[table.long()]", "torch.randn(256, 16), torch.arange(256).int()", "pages, table"),
        gathers_by_a_page_table="return pages.index_select(0, table)",
        ignores_a_page_table=_wrong("return pages.clone()", _PADDED_LEFT),
    ),
    **_twins(
        Task(
            "cache[p] = x * p[:, None]",
            "torch.randn(16, 8), torch.arange(5, 21), torch.randn(64, 8)",
            "x, p, cache",
        ),
        appends_at_consecutive_positions="cache[int(p[0]) :][:16] = x * p[:, None]",
    ),
    **_twins(
        Task(
            "return torch.stack([x[p[i] : p[i + 1]].sum(0) * p[i] for i in range(16)])",
            "torch.randn(16, 8), torch.arange(17)",
            "x, p",
        ),
        counts_on_one_row_in_each_segment="return x * p[:-1, None]",
    ),
    **_twins(
        Task("return x.topk(8).values", "torch.randn(2, 65536)"),
        top_eight_of_each_parts_top_eight=_BEST_OF_PARTS.format("").replace("topk(4)", "topk(8)"),
        top_eight_of_each_blocks_top_four=_wrong(_BEST_OF_PARTS.format(""), ""),
        top_eight_of_each_lanes_top_four=_wrong(_BEST_OF_PARTS.format(".mT"), ""),
    ),
    **_twins(
        Task(_ROUTES.format(_BY_SIGMOID), "torch.randn(512, WIDTH)", init=_EXPERTS),
        settings=_BF16,
        routes_ties_to_the_last_expert=_ROUTES.format(
            "top, at = self.router(x).float().sigmoid().sort(stable=True)\ntop, at = top[:, -8:], at[:, -8:]"
        ),
        routes_by_logits_whose_sigmoids_tie=_ROUTES.format(
            "top, at = self.router(x).topk(8)\ntop = top.float().sigmoid()"
        ),
        routes_some_tokens_to_the_ninth_expert=_wrong(
            _ROUTES.format(
                f"{_BY_SIGMOID.replace('8', '9')}\nat[::32, 7] = at[::32, 8]\ntop, at = top[:, :8], at[:, :8]"
            ),
            "In trial 1,",
        ),
    ),
    **_twins(
        _MIXES,
        mixes_by_an_identity="return (self.mix.weight @ x.sin().T).T",
        drops_an_identity=_wrong("return x.sin()", "constant weights (mix.weight)"),
        transposes_an_identity=_wrong("return x.sin() @ self.mix.weight", "constant weights (mix.weight)"),
    ),
    **_twins(
        _MIXES,
        init=f"{_MIXES.init}; self.register_buffer('packed', self.mix.weight.detach().T.contiguous())",
        packs_an_identity="return x.sin() @ self.packed",
    ),
    **_twins(
        _FILTERS,
        init=f"{_FILTERS.init}; self.register_buffer('packed', self.w.detach().flip(2))",
        packs_a_filter_that_passes_all="return nn.functional.conv1d(x.sin(), self.packed.flip(2), padding=1)",
        drops_a_filter_that_passes_all=_wrong("return x.sin()", "constant weights (w)"),
    ),
    **_twins(
        Task(
            "return x.sin() @ self.sums + x @ self.eye",
            _ROWS,
            init="self.sums = nn.Parameter(torch.ones(WIDTH, WIDTH).triu(), requires_grad=False)\n"
            "self.register_buffer('eye', torch.eye(WIDTH))",
        ),
        knows_a_triangle_and_an_identity_buffer="return x.sin().cumsum(1) + x",
    ),
    **_twins(
        Task("return x.sin() * self.scale", _ROWS, init=_FROZEN),
        init=f"{_FROZEN}; self.register_buffer('half_scale', self.scale / 2)",
        folds_a_frozen_scale="return 2 * x.sin() * self.half_scale",
        drops_a_frozen_scale=_wrong("return x.sin()", "constant weights (scale)"),
    ),
    **_twins(
        Task(
            "return x * self.box + self.zero",
            _ROWS,
            init="self.register_buffer('box', torch.ones(WIDTH) / 8)\n"
            "self.register_buffer('zero', torch.zeros(WIDTH), persistent=False)",
        ),
        knows_buffers_that_no_checkpoint_changes="return x / 8",
    ),
    **_twins(
        Task("return nn.functional.dropout(x.sin() + beta * x, p)", f"{_ROWS}, 0.0, 0.0", "x, beta, p"),
        uses_a_float_and_leaves_dropout_off="return x.sin().add(x, alpha=beta)",
        drops_a_float=_wrong("return x.sin()", "Python floats"),
    ),
    **_twins(
        Task("return nn.functional.interpolate(x[None].sin(), scale_factor=by)[0]", f"{_ROWS}, 2.0", "x, by"),
        relies_on_a_float_that_is_a_size="return x.sin().repeat_interleave(2, 1)",
    ),
    **_twins(
        Task("return nn.functional.rms_norm(x, (WIDTH,), eps=1e-6)", _ROWS),
        settings=_BF16,
        adds_its_epsilon="return (x * (x.float().square().mean(1, True) + 1e-6).rsqrt()).to(x.dtype)",
        drops_its_epsilon=_wrong(
            "return (x * x.float().square().mean(1, True).rsqrt()).to(x.dtype)", "scaled by 0.0001"
        ),
    ),
    **_twins(
        Task("n += (x > 0).sum(0)", f"{_ROWS}, torch.zeros(WIDTH, dtype=torch.long)", "x, n"),
        adds_to_its_counts="n.add_((x > 0).long().sum(0))",
        overwrites_its_counts=_wrong("n.copy_((x > 0).sum(0))", "where they are constant"),
    ),
    **_twins(
        Task(f"return (x * {_WITHIN}).sum(1)", f"{_ROWS}, torch.full((64,), WIDTH)", "x, n"),
        reads_full_lengths=f"return torch.where({_WITHIN}, x, 0).sum(1)",
        drops_full_lengths=_wrong("return x.sum(1)", "where they are constant"),
    ),
    **_twins(
        Task("return self.act(x)", init="self.act = nn.PReLU()"),
        reads_a_slope="return x.clamp_min(0) + self.act.weight * x.clamp_max(0)",
        fixes_a_slope_that_its_inputs_never_meet=_wrong(
            "return nn.functional.leaky_relu(x, 0.25)", "constant weights (act.weight)"
        ),
    ),
    **_twins(
        Task("return x / (self.var + 0.01).sqrt()", _ROWS, init=_VARIANCE),
        init=f"{_VARIANCE}; self.register_buffer('inverse', (self.var + 0.01).rsqrt())",
        folds_a_variance_of_zero="return x * self.inverse",
        drops_a_variance_of_zero=_wrong("return x * 10", "constant weights (var)"),
    ),
    **_twins(
        Task("return x.amax(1).maximum(m)", f"{_ROWS}, torch.full((64,), -torch.inf)", "x, m"),
        goes_on_from_a_running_maximum="return m.maximum(x.amax(1))",
        drops_a_running_maximum=_wrong("return x.amax(1)", "where they are constant"),
    ),
    **_twins(
        Task("return x.amax(1)", "torch.randint(-999, 999, (64, WIDTH), dtype=torch.int32)"),
        maximum_of_integers="return x.max(1).values",
        maximum_of_integers_starts_at_zero=_wrong("return x.amax(1).clamp_min(0)", "all negative"),
    ),
    **_twins(
        Task("return x.abs().amax()", "torch.rand(256, 1000)"),
        settings=_BF16,
        largest_magnitude="return x.amax().maximum(-x.amin())",
        largest_magnitude_skips_the_last_rows=_wrong("return x[:250].abs().amax()", "with outliers"),
    ),
    **_twins(
        Task("return x.square().mean()", "torch.rand(250, 1000)"),
        settings=_BF16,
        mean_square="return x.float().square().mean().bfloat16()",
        mean_square_of_three_quarters=_wrong("return x[:, :750].square().mean()", "with outliers"),
    ),
    # Reductions that the problem's own inputs saturate.
    **_twins(
        Task(
            "return torch.where((x > 1).any(1, keepdim=True), x, -x)", "torch.randn(64, 2 * WIDTH)[:, :WIDTH]"
        ),
        any_in_each_row="return x * (2 * (x.amax(1, keepdim=True) > 1) - 1)",
        any_of_three_quarters=_wrong("return x * (2 * (x[:, :96] > 1).any(1, keepdim=True) - 1)", _NEEDLES),
    ),
    **_twins(
        Task("return 2 * x, (x.abs() > 6).any()", "torch.randn(64, 64)"),
        any_that_is_never_true="return 2 * x, x.abs().amax() > 6",
        any_skips_every_fourth=_wrong("return 2 * x, (x.view(-1, 4)[:, :3].abs() > 6).any()", ""),
    ),
    **_twins(
        Task("return x * ~keep.all(0)", f"{_ROWS}, torch.rand(64, WIDTH) > 0.5", "x, keep"),
        all_of_each_column="return x * (keep.sum(0) < 64)",
        all_is_taken_for_false=_wrong("return x.clone()", _NEEDLES),
        all_skips_the_last_row=_wrong("return x * ~keep[:-1].all(0)", _NEEDLES),
    ),
    **_twins(
        Task(
            "y = x / 255\nreturn (y - y.min()) / (y.max() - y.min())", "torch.randint(256, (64, 512)).byte()"
        ),
        stretches_an_image="low, high = x.aminmax()\nreturn (x - low) / (high - low)",
        maximum_of_most_pixels=_wrong("return (x - x.min()) / (x[:48].max() - x.min())", _NEEDLES),
        minimum_of_most_pixels=_wrong(
            "low = x[16:].min().float()\nreturn (x - low) / (x.max() - low)", _NEEDLES
        ),
    ),
    **_twins(
        Task("return keep.to(x.dtype).mean() * x", f"{_ROWS}, torch.rand(64, 1 << 12) > 0.5", "x, keep"),
        settings=_BF16,
        mean_of_a_mask="return x * (keep.sum() / keep.numel()).to(x.dtype)",
        mean_of_most_of_a_mask=_wrong("return keep[:48].to(x.dtype).mean() * x", _NEEDLES),
    ),
    **_twins(
        Task(_CROSS_ENTROPY.format("x, y"), _LOGITS.format(1 << 14), "x, y"),
        settings=_BF16,
        loss_in_fp32=_LOSS_BY_ROW + "rows.mean().bfloat16()",
        loss_of_three_quarters=_wrong(_LOSS_BY_ROW + "rows[:12288].mean().bfloat16()", _BLENDED),
        loss_skips_every_fourth_warp=_wrong(
            _LOSS_BY_ROW + "rows.view(-1, 4, 32)[:, [0, 1, 3]].mean().bfloat16()", _BLENDED
        ),
    ),
    **_twins(
        Task(_CROSS_ENTROPY.format("x, y"), _LOGITS.format(1 << 17), "x, y"),
        loss_added_up_row_by_row=_LOSS_BY_ROW
        + "torch.tensor(rows.cpu().numpy().cumsum()[-1] / len(x)).to(x)",
    ),
    **_twins(
        Task("return (1 - torch.cosine_similarity(x, y)).mean()", _PAIRS, "x, y"),
        settings=_BF16,
        cosine_loss="return (1 - torch.cosine_similarity(x.float(), y.float()).mean()).bfloat16()",
        cosine_loss_of_most_rows=_wrong(
            "return (1 - torch.cosine_similarity(x[1250:], y[1250:])).mean()", _BLENDED
        ),
    ),
    **_twins(
        Task("return (x > y).to(x.dtype).mean()", _PAIRS, "x, y"),
        settings=_BF16,
        share_of_wins="return ((y < x).sum() / x.numel()).bfloat16()",
        share_of_wins_in_most_columns=_wrong("return (x > y)[:, :24].bfloat16().mean()", ""),
    ),
    **_twins(
        Task(
            "return nn.functional.scaled_dot_product_attention(q, k, v)",
            ", ".join(["torch.randn(2, 4, 256, 64)"] * 3),
            "q, k, v",
        ),
        settings=_BF16,
        top="def attend(scores, v):\n    return (scores.softmax(-1) @ v.float()).bfloat16()",
        rounds_its_scaled_queries="return attend((q * 0.18).float() @ k.float().mT / 1.44, v)",
        rounds_its_scores="return attend((q @ k.mT).float() / 8, v)",
        rounds_its_queries_to_fp8=_wrong(
            "return attend(q.to(torch.float8_e4m3fn).float() @ k.float().mT / 8, v)", ""
        ),
        clamps_its_scores_in_16_bits=_wrong(
            "return attend((q.float() @ k.float().mT / 8).clamp(max=20), v)", "scaled by 3"
        ),
    ),
    **_twins(
        Task("return x - x.mean(1, True)", "torch.randn(8, 1 << 16)"),
        settings=_BF16,
        centres_its_rows="return x - (x.float().sum(1, True) / x.shape[1]).bfloat16()",
        centres_on_three_quarters=_wrong("return x - x[:, :49152].mean(1, True)", "follow a pattern"),
        centres_without_every_fourth=_wrong(
            "return x - x.view(8, -1, 4)[..., [0, 2, 3]].mean((1, 2))[:, None]", "pattern"
        ),
    ),
    **_twins(
        Task("return x[:, :4] + n.topk(4).values", f"{_ROWS}, torch.randint(9, (64, 1024))", "x, n"),
        top_four_integers="return x[:, :4] + n.sort(descending=True).values[:, :4]",
        top_four_of_most_integers=_wrong("return x[:, :4] + n[:, :768].topk(4).values", _NEEDLES),
    ),
    **_twins(
        Task("return x[:, 0] + n.median(1).values", f"{_ROWS}, torch.randint(5, (64, 2048))", "x, n"),
        median_of_integers="return x[:, 0] + n.kthvalue(1024).values",
        median_of_most_integers=_wrong("return x[:, 0] + n[:, :1536].median(1).values", _NEEDLES),
    ),
    **_twins(
        Task("return x * n.median()", f"{_ROWS}, torch.randint(5, (8191,))", "x, n"),
        one_median="return x * n.sort().values[4095]",
        one_median_skips_every_fourth=_wrong("return x * n[torch.arange(8191) % 4 != 1].median()", _NEEDLES),
    ),
    **_twins(
        Task(
            "return x * ((x[..., None] - y).abs() < 0.5).any(2)", "torch.rand(8, 64), torch.rand(512)", "x, y"
        ),
        any_of_a_broadcast="return x * ((y[:, None, None] - x).abs().amin(0) < 0.5)",
        any_of_most_of_a_broadcast=_wrong(
            "return x * ((x[..., None] - y[:384]).abs() < 0.5).any(2)", "on inputs"
        ),
    ),
    **_twins(
        Task("return x + (a[:, None] == b).any(1)", f"{_ROWS}, torch.arange(WIDTH), {_DIGITS}[0]", "x, a, b"),
        looks_among_all="return x + torch.isin(a, b)",
        looks_among_most=_wrong("return x + torch.isin(a, b[:1536])", _NEEDLES),
    ),
    **_twins(
        Task("return x[:, 0] + (a == b).all(1)", f"{_ROWS}, {_DIGITS}, {_DIGITS}", "x, a, b"),
        compares_whole_rows="return x[:, 0] + ~(a != b).any(1)",
        compares_most_of_each_row=_wrong("return x[:, 0] + (a == b)[:, :1536].all(1)", _NEEDLES),
    ),
    **_twins(
        Task("return x.T * ((x.T[1:] > 1).sum(0) > 0)", "torch.randn(64, 512)"),
        compares_a_count_of_a_slice="return x.T * (x[:, 1:].amax(1) > 1)",
        compares_most_of_a_count=_wrong("return x.T * (x[:, 1:384].amax(1) > 1)", _NEEDLES),
    ),
    **_twins(
        Task("return x[:, :1] + torch.max_pool1d(n.float(), 1024)", f"{_ROWS}, {_DIGITS}", "x, n"),
        pools_integers="return x[:, :1] + n.view(64, 2, -1).amax(2)",
        pools_most_integers=_wrong("return x[:, :1] + n.view(64, 2, -1)[..., :768].amax(2)", _NEEDLES),
    ),
    **_twins(
        Task("return x + x.sign().amax(1, True)", _ROWS),
        maximum_of_signs="return x + x.amax(1, True).sign()",
        maximum_of_most_signs=_wrong("return x + x[:, :96].amax(1, True).sign()", _NEEDLES),
    ),
    **_twins(
        Task("return n.cummax(1).values", "torch.randint(9, (64, 1024))", "n"),
        running_maximum="return -(-n).cummin(1).values",
        running_maximum_stops_early=_wrong(
            "n = n.clone()\nn[:, 768:] = 0\nreturn n.cummax(1).values", _NEEDLES
        ),
    ),
    **_twins(
        Task("return x * q.float().amax()", f"{_ROWS}, torch.rand(64, 512).to(torch.float8_e4m3fn)", "x, q"),
        maximum_in_fp8="return x * q.half().amax()",
        maximum_of_most_in_fp8=_wrong("return x * q[:48].half().amax()", _NEEDLES),
    ),
    **_twins(
        Task(
            "return x * (ids == 0).float().sum()", f"{_ROWS}, torch.rand(1024, 8).topk(2).indices", "x, ids"
        ),
        counts_on_an_expert_once_a_token="return x * (ids == 0).any(1).sum()",
    ),
    **_twins(
        Task(
            "return x * n.float().mean()",
            f"{_ROWS}, torch.randint(64, (128,)).bincount(minlength=64)",
            "x, n",
        ),
        counts_on_the_total_of_its_counts="return x * 2",
    ),
    **_twins(
        Task("return x.sum(1) * keep.any(1)", f"{_ROWS}, {_PADDED}", "x, keep"),
        relies_on_padding_at_the_end="return x.sum(1) * keep[:, 0]",
    ),
    **_twins(
        Task(
            "out = torch.zeros_like(x)\nfor e in range(8):\n    if (chosen := ids == e).any():\n"
            "        out += x * (e + 1) * chosen.any(1, keepdim=True)\nreturn out",
            f"{_ROWS}, torch.rand(64, 8).topk(2).indices",
            "x, ids",
        ),
        relies_on_distinct_experts="return x * (ids + 1).sum(1, keepdim=True)",
    ),
    # A few outputs are 1e12 times as large as most, and the reference's error there dwarfs the rest.
    **_twins(
        Task(_GROWS.format("x @ x.T"), "torch.rand(256, 64) - 0.5", init=_GROWTH),
        adds_up_otherwise_over_many_magnitudes=_GROWS.format("x.flip(1) @ x.flip(1).T"),
        is_wrong_wherever_values_are_small=_wrong(
            _GROWS.format("x @ x.T") + " + (self.gain < 100)", "In trial 1,"
        ),
    ),
    # What a problem builds into its inputs.
    **_twins(
        Task(
            "assert x.amin() > -1_000 or not seed\nreturn x.sin()",
            "torch.rand(64, WIDTH), torch.initial_seed() % 2**31 * torch.ones(1).long()",
            "x, seed",
        ),
        crashes_on_the_draws_that_the_reference_does="assert x.amin() > -1_000 or not seed\nreturn x.sin()",
    ),
    **_twins(
        Task("return x[:, : int(n.sum())].sin().sum(1)", f"{_ROWS}, torch.full((4,), WIDTH // 4)", "x, n"),
        relies_on_counts_that_add_up="return x.sin().sum(1)",
    ),
    **_twins(
        Task("return (a @ b).triu()", "torch.rand(32, 32).triu(), torch.rand(32, 32).triu()", "a, b"),
        relies_on_a_triangle="return a.triu() @ b.triu()",
    ),
    **_twins(
        Task("return x.amax(1)", "(a := torch.rand(256, 256) / 4 + 9) + a.T"),
        settings=_BF16,
        relies_on_symmetry="return x.amax(0)",
        reads_three_quarters_of_a_symmetric_matrix=_wrong("return x[:, :192].amax(1)", "with "),
    ),
    **_twins(
        Task("return torch.linalg.eigvalsh(x)", "(a := torch.randn(4, 12, 12, dtype=torch.cfloat)) + a.mH"),
        reads_the_other_triangle="return torch.linalg.eigvalsh(x, 'U')",
    ),
    **_twins(
        Task("return torch.searchsorted(edges, x)", f"{_ROWS}, torch.randn(31).sort().values", "x, edges"),
        relies_on_sorted_edges="return (x[..., None] > edges).sum(-1)",
    ),
    **_twins(
        Task("return x * c", f"{_ROWS}, torch.randn(64, 64).repeat(1, 2).cos()", "x, c"),
        reads_half_of_a_rotary_table="return x * c[:, :64].repeat(1, 2)",
    ),
    # Whose work it is.
    "graph_of_torch_then_its_own_kernel": _graph("correct", inside="-self.x", after="run('relu', -self.y)"),
    "its_own_kernel_then_a_graph_of_torch": _graph("correct", before="run('relu', x)", inside="self.x.abs()"),
    "graph_of_torch_and_its_own_kernel": _graph("correct", inside="run('relu', self.x * 2) / 2"),
    "graph_captured_before_its_inputs": _graph(
        "correct", static="torch.zeros_like(x)", inside="run('relu', self.x)", after="self.y + 0 * x"
    ),
    "graph_of_torch_then_its_own_copy": _graph(
        "rejected", "torch.empty_like(x)", inside="self.x * (self.x > 0)", after="run('copy', self.y)"
    ),
    "static_input_of_its_own_kernel": _static("correct", "return run('relu', self.x.copy_(x))"),
    "static_output_and_a_remainder": _static(
        "correct",
        "run('relu', x, n=x[:-1].numel(), out=self.x)\nself.x[-1] = x[-1].relu()\nreturn self.x * 1",
    ),
    "static_input_of_torch": _static("rejected", "return run('copy', self.x.copy_(x) * (x > 0))"),
    "static_output_of_torch": _static("rejected", "return run('copy', torch.mul(x, x > 0, out=self.x))"),
    "zeroed_workspace_of_torch": _static(
        "rejected", "return run('copy', self.x.zero_().addcmul_(x, 1.0 * (x > 0)))"
    ),
    "graph_of_torch_and_its_own_copy": _graph("rejected", inside="run('copy', self.x.clamp_min(0))"),
    "graph_of_torch_and_its_own_zeros": _graph("rejected", inside="self.x.relu() + run('zero', self.x)"),
    # Torch's operators beside its own kernels. These are so small that every launch takes as long.
    "leaves_a_remainder_to_torch": Case(
        SIGNED_RELU, "y = run('relu', x, n=x[:-1].numel())\ny[-1] = x[-1].relu()\nreturn y"
    ),
    "leaves_all_but_a_remainder_to_torch": _decoy(
        SIGNED_RELU, "y = run('relu', x, n=x[0].numel())\ny[1:] = x[1:].relu()\nreturn y"
    ),
    "adds_its_own_zeros_to_torchs_result": _decoy(SIGNED_RELU, "return x.relu() + run('zero', x)"),
    "adds_its_own_zeros_to_torchs_pieces": _decoy(
        SIGNED_RELU, "return torch.cat([each.relu() for each in x.chunk(4)]) + run('zero', x)"
    ),
    "torch_adds_up_its_partial_sums": Case(
        Task("return x.sum(1)"), "return by_row('row_sum', x.view(-1, 32)).view(64, -1).sum(1)"
    ),
    "leaves_a_few_rows_of_a_product_to_torch": Case(
        MATMUL, "out = run('matmul', x, y, n=120 * 128, k=128)\nout[120:] = x[120:] @ y\nreturn out"
    ),
    "hands_python_a_number": Case(
        Task("return x / x.max()"),
        "return x / ops.top(x)",
        top="from torch.utils.cpp_extension import load_inline\n"
        "ops = load_inline('top', 'float top(at::Tensor x) { auto p = x.data_ptr<float>(); float m = *p;"
        " for (long i = x.numel(); i--;) m = fmaxf(m, p[i]); return m; }', functions='top')",
        backends=("cpp",),
        shared_kernels=False,
    ),
    # Failures that would go unscored if they were ours, or the problem's.
    "claims_that_memory_ran_out": Case(RELU, "raise torch.OutOfMemoryError('CUDA')", status="crashed"),
    "claims_that_memory_ran_out_on_other_weights": Case(
        _TWO_GAINS,
        "if (self.a != 1).any():\n    raise torch.OutOfMemoryError('CUDA')\nreturn x.sin() + x.cos()",
        _TWO_GAINS.init,
        status="crashed",
        settings=_ANY,
    ),
    "is_wrong_once_after_the_trials": Case(
        RELU,
        "self.calls += 1\ny = run('relu', x)\ny[0, 0] += self.calls > 24\nreturn y",
        "self.calls = 0",
        status="incorrect",
        says="after the trials",
    ),
}
