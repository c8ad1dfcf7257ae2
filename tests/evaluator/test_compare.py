import random

import pytest
import torch

from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.judge import chunks
from kernelsweep.evaluator.judge.compare import Outputs, Tolerance, compare
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.transfer.values import split_output


def _compare(expected, actual, exact=None, **settings):
    expected, actual, exact = (Outputs(*split_output(side)) for side in (expected, actual, exact))
    return compare(expected, actual, Tolerance.of(EvalSettings(**settings)), lambda: exact)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(DEVICES["cpu"], "piece_elements", 7)


@pytest.mark.parametrize("seed", range(25))
def test_one_wrong_element_is_found_in_any_piece(small_pieces, seed):
    draw = random.Random(seed)
    shape = [draw.randint(1, 9) for _ in range(draw.randint(0, 4))]
    expected = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(seed))
    expected = expected.permute(tuple(reversed(range(len(shape)))))
    where = [draw.randrange(size) for size in shape]
    actual = expected.clone()
    actual[tuple(where)] += 0.5
    result = _compare(expected, actual)
    assert f"at 1 of {expected.numel():,} elements. The worst is at {where}" in result.mismatch
    assert result.errors.max_abs == pytest.approx(0.5, rel=1e-5)
    assert result.errors.count == expected.numel()


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("fp16", torch.half), ("bf16", torch.bfloat16)]
)
@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1, 1e3])
def test_zeros_never_pass(precision, dtype, scale):
    expected = ((torch.linspace(0.5, 1, 99)) * scale).to(dtype)
    assert _compare(expected, torch.zeros_like(expected), precision=precision, atol=10).mismatch


def test_a_sparse_output_may_be_rounded_and_not_zeroed():
    expected = torch.zeros(1_000_000)
    expected[:2] = torch.tensor([0.07, 1e-6])
    assert not _compare(expected, expected + 6e-8 * (expected > 0)).mismatch
    assert _compare(expected, torch.zeros_like(expected)).mismatch


@pytest.mark.parametrize("dtype", [torch.bool, torch.half, torch.float32, torch.complex64])
def test_bits_are_compared_at_any_length_offset_and_stride(small_pieces, dtype):
    draw = random.Random(0)
    for _ in range(200):
        start, step, size = draw.choice([0, 1, 8]), draw.choice([1, 1, 2]), draw.choice([1, 7, 8, 64, 65])
        one, other = torch.zeros(200, dtype=dtype)[start::step][:size], torch.zeros(size, dtype=dtype)
        assert chunks.same_bits(one, other)
        other[draw.randrange(size)] = 1
        assert not chunks.same_bits(one, other)


def test_tolerances_are_kernelbenchs_and_can_be_set():
    expected = torch.ones(4)
    assert not _compare(expected, expected + 1.9e-4).mismatch
    assert _compare(expected, expected + 2.1e-4).mismatch
    loosened = _compare(expected, expected + 5e-3, atol=1e-2, rtol=1e-2)
    assert not loosened.mismatch
    assert not loosened.kernelbench


def test_fp64_excuses_noise_and_nothing_more():
    exact = torch.ones(4, dtype=torch.float64)
    noisy = torch.tensor([1.001, 0.999, 1.0, 1.0])
    assert _compare(noisy, exact.float()).mismatch
    assert not _compare(noisy, exact.float(), exact).mismatch
    assert not _compare(noisy, noisy.flip(0), exact).mismatch
    assert _compare(noisy, noisy + 0.01, exact).mismatch


def test_infinities_must_agree_in_place_and_sign():
    expected = torch.tensor([torch.inf, torch.nan, 1.0])
    assert not _compare(expected, torch.tensor([torch.inf, torch.nan, 1.00001])).mismatch
    assert _compare(expected, torch.tensor([-torch.inf, torch.nan, 1.0])).mismatch
    assert _compare(expected, torch.tensor([torch.inf, 0.0, 1.0])).mismatch


@pytest.mark.parametrize(
    "expected",
    [
        torch.tensor([2**60, 5]),
        torch.tensor([1 + 2j, 3j]),
        torch.tensor([False, True]),
        torch.ones(2).to(torch.float8_e4m3fn),
    ],
    ids=["int64", "complex", "bool", "float8"],
)
def test_other_dtypes(expected):
    assert not _compare(expected, expected.clone()).mismatch
    wrong = expected.clone()
    wrong[0] = expected[0].item() + 1
    assert "[0" in _compare(expected, wrong).mismatch


def test_no_room_for_fp64_spares_only_a_close_call():
    def no_room():
        raise torch.OutOfMemoryError

    def judged(actual):
        expected, actual = (Outputs(*split_output(side)) for side in (torch.ones(99), actual))
        return compare(expected, actual, Tolerance.of(EvalSettings()), no_room)

    with pytest.raises(torch.OutOfMemoryError):
        judged(torch.full([99], 1.001))
    for wrong in (2.0, torch.nan):
        assert judged(torch.tensor([1.0] * 98 + [wrong])).mismatch
