import random
import re

import pytest
import torch

from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.devices.device import POISON
from kernelsweep.evaluator.judge.compare import Outputs, compare
from kernelsweep.evaluator.judge.rules import Rules
from kernelsweep.evaluator.records.base import BadProblem
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.transfer import chunks
from kernelsweep.evaluator.transfer.values import split_output
from kernelsweep.problems.record import Problem


def _compare(expected, actual, exact=None, **settings):
    expected, actual, exact = (Outputs(*split_output(side)) for side in (expected, actual, exact))
    return compare(expected, actual, Rules(EvalSettings(**settings)), lambda: exact)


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
    assert not loosened.source_correct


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
        return compare(expected, actual, Rules(EvalSettings()), no_room)

    with pytest.raises(torch.OutOfMemoryError):
        judged(torch.full([99], 1.001))
    for wrong in (2.0, torch.nan):
        assert judged(torch.tensor([1.0] * 98 + [wrong])).mismatch


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_may_round_the_other_way_here_and_there(dtype):
    codes = torch.randint(60, 100, (400,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def mismatch(steps, every):
        moved = codes.clone()
        moved[::every] += steps
        return _compare(codes.view(dtype), moved.view(dtype)).mismatch

    assert not mismatch(1, every=10)
    assert mismatch(1, every=2)
    assert mismatch(2, every=400)


def test_fp4_is_compared_by_its_values():
    def mismatch(*last):
        expected, actual = (
            torch.tensor([0x52] * 20 + end, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
            for end in ([0x00, 0x44], list(last))
        )
        return _compare(expected, actual).mismatch

    assert not mismatch(0x88, 0x45)  # minus zero, and 3 for 2
    assert "[21, 1]: expected 2, got 6" in mismatch(0x00, 0x74)


def _stated(expected, actual, settings=None, **stated):
    rules = Rules.read(
        settings or EvalSettings(), Problem(name="p", source=""), {"KERNELSWEEP_RULES": stated}
    )
    return compare(*(Outputs(*split_output(side)) for side in (expected, actual)), rules).mismatch


def test_a_matched_ratio_excuses_neither_nans_nor_a_sparse_output():
    expected = torch.ones(100)
    one_off = torch.cat([expected[1:], torch.tensor([3.0])])
    assert not _stated(expected, one_off, matched_ratio=0.99)
    assert _stated(expected, one_off, matched_ratio=0.99, error_cap=1)
    assert _stated(expected, one_off.masked_fill(one_off > 1, torch.nan), matched_ratio=0.9)
    assert _stated(one_off - 1, torch.zeros(100), matched_ratio=0.9)


def test_the_settings_tolerance_comes_before_the_problems():
    expected = torch.ones(4)
    assert not _stated(expected, expected * 1.03, rtol=0.05)
    assert _stated(expected, expected * 1.03, EvalSettings(rtol=0.01), rtol=0.05)


@pytest.mark.parametrize(
    ("stated", "says"),
    [
        ({"tolerance": 1}, "['tolerance']"),
        ({"matched_ratio": 99}, "['matched_ratio']"),
        ({"forbidden": ["topkk"]}, "'topk'?"),
    ],
)
def test_a_misstated_rule_is_named(stated, says):
    with pytest.raises(BadProblem, match=re.escape(says)):
        _stated(1.0, 1.0, **stated)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_only_our_own_nan_is_put_down_to_unwritten_memory(dtype):
    expected = torch.ones(4, dtype=dtype)
    unwritten = torch.full([expected.nbytes], POISON, dtype=torch.uint8).view(dtype)
    assert "never written" in _compare(expected, unwritten).mismatch
    assert "never written" not in _compare(expected, (expected - 1) / 0).mismatch


def test_a_nan_that_torch_has_rounded_to_bf16_is_not_put_down_to_unwritten_memory():
    ones = torch.ones(64)
    assert "never written" not in _compare(ones.bfloat16(), (-ones).log().bfloat16()).mismatch
