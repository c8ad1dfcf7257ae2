"""A constructor that reads kept draws must see just what it would have drawn."""

import pytest
import torch
from torch import nn

from kernelsweep.evaluator.build.cache import weights_cache
from kernelsweep.evaluator.build.meta_run.weights import CachedWeights, caching_weights

SIDE = 1100  # its square, in fp32, is just large enough to be kept


def linear():
    return list(nn.Linear(SIDE, SIDE).parameters())


def mixed():
    scaled, table = torch.randn(SIDE, SIDE) * 0.02, nn.Embedding(SIDE, SIDE).weight
    nn.init.xavier_uniform_(table)
    return [scaled, torch.rand(3), table, torch.rand((SIDE, SIDE), dtype=torch.float64), *linear()]


def unusual():
    own, turned = torch.Generator().manual_seed(1), torch.empty(SIDE, SIDE).t()
    return [
        torch.randn(SIDE, SIDE, generator=own),
        turned.normal_(),
        torch.empty(SIDE, SIDE).normal_(generator=own),
    ]


def drawn(make, seed=42):
    torch.manual_seed(seed)
    return [*make(), torch.rand(5)]  # the last shows where the generator was left


def same(ones, others):
    return all(torch.equal(one, other) for one, other in zip(ones, others, strict=True))


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSWEEP_CACHE_DIR", str(tmp_path))
    return weights_cache().path("")


@pytest.mark.parametrize(("make", "kept"), [(linear, 1), (mixed, 5), (unusual, 0)])
def test_kept_draws_are_the_real_ones(entries, make, kept):
    for _ in range(2):
        with caching_weights():
            got = [drawn(make), drawn(make, seed=7)]
        assert same(got[0], drawn(make)) and same(got[1], drawn(make, seed=7))
        assert len(list(entries.glob("*"))) == 2 * kept


def test_a_runner_reads_what_was_kept_and_adds_nothing(entries):
    with caching_weights():
        drawn(linear)
    (entry,) = entries.iterdir()
    with entry.open("r+b") as file:
        file.write(bytes(4))
    with CachedWeights(entries):
        assert drawn(linear)[0][0, 0] == 0
        drawn(mixed)
    assert list(entries.iterdir()) == [entry]


def test_a_draw_that_was_cut_short_is_made_again(entries):
    with caching_weights():
        drawn(linear)
        (entry,) = entries.iterdir()
        whole = entry.read_bytes()
        entry.write_bytes(whole[:-1])
        got = drawn(linear)
    assert same(got, drawn(linear)) and entry.read_bytes() == whole
