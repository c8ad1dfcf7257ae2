import dataclasses
import math
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from kernelsweep.evaluator.judge import fused_survey
from kernelsweep.evaluator.judge.compare import Outputs, compare
from kernelsweep.evaluator.judge.rules import Rules
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.transfer.values import split_output
from kernelsweep.problems.record import Problem

ODD_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42, 6e-8, 3e38, -3e38)


@pytest.mark.nvcc
@pytest.mark.parametrize("dtype", fused_survey.DTYPES)
@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
def test_the_kernel_compiles_with_no_card(dtype, capability):
    binary = fused_survey.compile_survey(dtype, capability)
    assert binary.startswith(b"\x7fELF") and b".text.survey" in binary


def _case(seed):
    """Mostly close, with one element at the edge of the tolerance, or odd on one side or both."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype, shape = draw.choice(fused_survey.DTYPES), draw.choice([(), (1,), (33, 7), (5, 64, 3), (700, 501)])
    wanted = torch.randn(shape) * draw.choice([1e-20, 1e-3, 1, 1, 1e3]) * (torch.rand(shape) < 0.9)
    got = wanted * (1 + draw.choice([0, 1e-6, 1e-3]) * torch.randn(shape))
    where, bound = tuple(map(draw.randrange, shape)), 1e-4 if dtype == torch.float32 else 1e-2
    if draw.random() < 0.5:
        got[where] = wanted[where] + bound * (1 + wanted[where].abs()) * draw.choice(
            [0.5, 1, 1 + 1e-7, -1, 2]
        )
    else:
        wanted[where] = draw.choice(ODD_VALUES)
        got[where] = draw.choice([wanted[where], draw.choice(ODD_VALUES)])
    if len(shape) > 1 and draw.random() < 0.5:
        wanted = wanted.mT.contiguous().mT
    stated = {"atol": bound, "rtol": bound, "error_cap": draw.choice([None, bound])}
    rules = Rules.read(EvalSettings(), Problem(name="p", source=""), {"KERNELSWEEP_RULES": stated})
    return *(Outputs(*split_output(side.to("cuda", dtype))) for side in (wanted, got)), rules


def _compare_both_ways(seeds):
    fused = [compare(*_case(seed)) for seed in seeds]
    launched = fused_survey._kernel.cache_info().currsize
    fused_survey.suits = lambda wanted, got: False
    return fused, [compare(*_case(seed)) for seed in seeds], launched


@pytest.mark.gpu
def test_it_finds_what_torch_finds():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fused, plain, kernels = pool.submit(_compare_both_ways, range(1500)).result()
    assert kernels == len(fused_survey.DTYPES)
    assert len({(bool(each.mismatch), each.source_correct) for each in plain}) == 4
    for seed, (ours, theirs) in enumerate(zip(fused, plain, strict=True)):
        assert dataclasses.replace(ours, errors=theirs.errors) == theirs, seed
        assert dataclasses.astuple(ours.errors) == pytest.approx(dataclasses.astuple(theirs.errors), 1e-9, 0)
