from collections import Counter

import pytest
import torch

from kernelsweep.problems import popcorn
from kernelsweep.problems.popcorn.shapes import trial

MODES = [None, "large_band", "awkward", "wide"]


def over_trials(draw, count=2000):
    values = []
    for seed in range(count):
        with trial(seed):
            values.append(draw())
    return values


def test_jitter_covers_its_band_and_no_more():
    assert set(over_trials(lambda: popcorn.jitter_int(100))) == set(range(85, 116))
    assert set(over_trials(lambda: popcorn.jitter_int(100, align=8))) == {80, 88, 96, 104, 112}
    assert set(over_trials(lambda: popcorn.jitter_int(10, min_ratio=0, max_ratio=0.5, minimum=3))) == {
        3,
        4,
        5,
    }
    assert set(over_trials(lambda: popcorn.jitter_int(4, align=8))) == {8}


def test_trial_int_includes_both_ends_and_draws_anew():
    pairs = set(over_trials(lambda: (popcorn.trial_int(1, 2), popcorn.trial_int(1, 2))))
    assert pairs == {(1, 1), (1, 2), (2, 1), (2, 2)}


def test_modes_have_their_shares_and_bands():
    shares = Counter(over_trials(popcorn.sample_input_mode))
    assert shares == pytest.approx({"large_band": 1200, "awkward": 600, "wide": 200}, abs=70)
    assert set(over_trials(lambda: popcorn.trial_dim(100, mode="large_band"))) == set(range(90, 111))
    assert set(over_trials(lambda: popcorn.trial_dim(100, mode="wide"))) == set(range(80, 121))
    assert {size % 16 for size in over_trials(lambda: popcorn.trial_dim(512, mode="awkward", align=8))} == {8}
    with pytest.raises(ValueError, match="large_band, awkward, wide"):
        popcorn.trial_dim(8, mode="narrow")


def test_a_size_asked_for_twice_in_a_trial_is_one_size():
    assert all(over_trials(lambda: popcorn.jitter_int(500) == popcorn.jitter_int(500)))
    assert all(over_trials(lambda: popcorn.trial_dim(500, "n") == popcorn.trial_dim(500, "n")))
    assert not all(over_trials(lambda: popcorn.trial_dim(500, "n") == popcorn.trial_dim(500, "m")))


def test_outside_a_trial_sizes_follow_the_global_generator():
    def sizes(seed):
        torch.manual_seed(seed)
        return [popcorn.jitter_int(1000) for _ in range(4)]

    assert sizes(1) == sizes(1) != sizes(2)


@pytest.mark.parametrize("mode", MODES)
def test_dispatch_gives_every_token_a_row_of_its_expert(mode):
    hidden, experts, slots, offsets = popcorn.moe_dispatch_inputs(512, 128, 8, mode=mode)
    assert len(hidden) % 64 == hidden.shape[1] % 16 == 0
    assert {experts.dtype, slots.dtype, offsets.dtype} == {torch.int32}
    rows = offsets[experts] + slots
    assert sorted(rows.tolist()) == list(range(len(hidden)))
    assert (slots >= 0).all() and (rows < offsets[experts + 1]).all()


@pytest.mark.parametrize("mode", MODES)
def test_combine_gates_sum_to_one_for_each_token(mode):
    hidden, tokens, gates, count = popcorn.moe_combine_inputs(512, 128, 3, mode=mode)
    assert type(count) is int and count % 64 == 0 and len(hidden) == 3 * count
    assert tokens.dtype == torch.int32 and tokens.bincount().tolist() == [3] * count
    torch.testing.assert_close(torch.zeros(count).index_add(0, tokens, gates), torch.ones(count))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("helper", "sizes", "layout"),
    [
        ("make_csr_graph", [64], "E NF"),
        ("make_csr_graph_with_edge_weights", [64], "E E NF"),
        ("make_csr_fused_attention_value_graph", [64], "E E NF"),
        ("make_csr_degree_normalized_graph", [64], "E NF N"),
        ("make_csr_multihead_spmm_graph", [3, 64], "E EH NHF"),
        ("make_csr_scalar_edge_scores", [], "E"),
        ("make_csr_multihead_edge_scores", [3], "EH"),
    ],
)
def test_graphs_are_well_formed(helper, sizes, layout, mode):
    row_ptr, *rest = getattr(popcorn, helper)(200, 5, *sizes, mode=mode)
    assert row_ptr.dtype == torch.int32 and row_ptr[0] == 0
    assert 1 <= row_ptr.diff().min() < row_ptr.diff().max() <= 13
    known = {"N": len(row_ptr) - 1, "E": int(row_ptr[-1]), "H": 3}
    for tensor, axes in zip(rest, layout.split(), strict=True):
        for axis, size in zip(axes, tensor.shape, strict=True):
            assert size % 8 == 0 if axis == "F" else size == known[axis]
    if "scores" not in helper:
        assert rest[0].dtype == torch.int32 and 0 <= rest[0].min() < rest[0].max() < known["N"]


def test_degrees_count_incoming_edges_and_the_node_itself():
    _, columns, _, degrees = popcorn.make_csr_degree_normalized_graph(50, 4, 8)
    assert degrees.dtype == torch.float32
    assert degrees.tolist() == [columns.tolist().count(node) + 1 for node in range(len(degrees))]
