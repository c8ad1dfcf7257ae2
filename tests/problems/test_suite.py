"""The vectorised references against the plain loops that their docstrings describe."""

import itertools
from collections import Counter

import pytest
import torch

from kernelsweep.problems.discovery import PROBLEM_SETS, ProblemSelection, find_problems, read_problem
from kernelsweep.problems.loader import load_problem

SUITE = find_problems(ProblemSelection(), "original", "cpu")
OFFLINE = [problem for problem in SUITE if "transformers" not in problem.source]


@pytest.fixture(autouse=True)
def no_autograd():
    with torch.no_grad():
        yield


def run(problem, dtype=torch.float64):
    loaded = load_problem(problem)
    model = loaded.model_class(*loaded.init_inputs(0)).to(dtype)
    inputs = [
        value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for value in loaded.draw_inputs(1, torch.device("cpu"))
    ]
    return model, inputs, model(*inputs)


def builtin(name):
    return read_problem(f"builtin/{name}.py", "cpu", "popcorn2")


def test_every_problem_has_two_sizes_and_three_sets():
    assert len(SUITE) >= 40 and set(Counter(problem.level for problem in SUITE)) == {1, 2, 3, 4}
    versions = [
        find_problems(ProblemSelection(), problem_set, device)
        for problem_set, device in itertools.product(PROBLEM_SETS, ("cpu", "cuda"))
    ]
    for same in zip(*versions, strict=True):
        assert len({problem.source for problem in same}) == 6, same[0].name
        assert not any("on a CPU" in problem.source or "# jittered" in problem.source for problem in same)


@pytest.mark.parametrize("problem", OFFLINE, ids=lambda problem: problem.name)
def test_results_are_finite_and_keep_the_precision(problem):
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        result = run(problem, dtype)[2]
        for output in result if isinstance(result, tuple) else [result]:
            assert output.isfinite().all() and (output.dtype == dtype or not output.is_floating_point())


def test_moe_dispatch():
    model, (x, ids), (rows, offsets) = run(builtin("level1/6_moe_dispatch"))
    for expert in range(model.experts):
        assert torch.equal(rows[offsets[expert] : offsets[expert + 1]], x[(ids == expert).any(dim=1)])


def test_moe_feed_forward():
    model, (x, ids, logits), result = run(builtin("level3/2_moe_feed_forward"))
    for token in range(0, len(x), 9):
        routes = zip(ids[token], logits[token].softmax(0), strict=True)
        expected = model.shared(x[token]) + sum(gate * model.experts[e](x[token]) for e, gate in routes)
        torch.testing.assert_close(result[token], expected)


def test_csr_spmm():
    _, (row_ptr, columns, values, dense), result = run(builtin("level1/10_csr_spmm"))
    rows = [values[a:b] @ dense[columns[a:b]] for a, b in itertools.pairwise(row_ptr)]
    torch.testing.assert_close(result, torch.stack(rows))


def test_edge_softmax():
    _, (scores, targets, _), result = run(builtin("level1/11_edge_softmax"))
    torch.testing.assert_close(result, torch.cat([scores[targets == n].softmax(0) for n in targets.unique()]))


def test_block_quantise_uses_its_range_and_stays_within_a_step():
    _, (x,), (codes, exponents) = run(builtin("level1/17_block_quantise"), torch.float32)
    steps = 2.0 ** exponents.repeat_interleave(32, dim=1).float()
    assert ((codes * steps - x).abs() <= steps).all()
    assert (codes.unflatten(1, (-1, 32)).abs().amax(dim=-1) >= 64).all()


def test_int4_dequant_matmul():
    model, (x,), result = run(builtin("level2/3_int4_dequant_matmul"))
    columns = torch.arange(x.shape[1])
    groups = columns // (x.shape[1] // model.scales.shape[1])
    codes = (model.packed[:, columns // 2] >> (4 * (columns % 2))) & 15
    torch.testing.assert_close(
        result, x @ ((codes - model.zero_points[:, groups]) * model.scales[:, groups]).T
    )


def test_paged_decode_attention():
    _, (q, k, v, table, lengths), result = run(builtin("level2/7_paged_decode_attention"))
    for row, head in itertools.product(range(len(q)), range(q.shape[1])):
        kv_head = head // (q.shape[1] // k.shape[2])
        keys, values = (torch.cat(list(cache[table[row]]))[: lengths[row], kv_head] for cache in (k, v))
        weights = (keys @ q[row, head] / q.shape[2] ** 0.5).softmax(0)
        torch.testing.assert_close(result[row, head], weights @ values)


def test_gated_linear_recurrence():
    _, (x, gate), result = run(builtin("level2/9_gated_linear_recurrence"))
    state = 0
    for step in range(x.shape[1]):
        decay = gate[:, step].sigmoid()
        state = decay * state + (1 - decay) * x[:, step]
        torch.testing.assert_close(result[:, step], state)


def test_state_space_scan():
    scan = load_problem(builtin("level3/4_state_space_mixer")).namespace["scan"]
    x, b, c = (torch.randn(2, 48, *axes, dtype=torch.float64) for axes in ((3, 4), (5,), (5,)))
    log_decay = -0.1 * torch.rand(2, 48, 3, dtype=torch.float64)
    result, memory = scan(x, log_decay, b, c), 0
    for t in range(48):
        memory = log_decay[:, t, :, None, None].exp() * memory + x[:, t, :, :, None] * b[:, t, None, None]
        torch.testing.assert_close(result[:, t], (memory * c[:, t, None, None]).sum(dim=-1))


def test_lattice_boltzmann_conserves_mass_and_momentum():
    model, (before,), after = run(builtin("level2/15_lattice_boltzmann_step"))
    moments = torch.cat([torch.ones(9, 1), model.directions], dim=1)
    totals = [f.sum(dim=(1, 2)) @ moments for f in (before, after)]
    torch.testing.assert_close(*totals, atol=1e-4, rtol=0)
