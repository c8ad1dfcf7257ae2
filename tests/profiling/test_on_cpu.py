"""The actions through a real station, where there are times but no counters."""

import pytest

from kernelsweep.evaluator.profiling.ceilings import ceilings
from kernelsweep.evaluator.records.settings import EvalSettings
from tests.profiling.kernels import problem

TASK = problem("(x @ y).relu()", (256, 256), (256, 256))
SOURCE = '''
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("clamp", """
void clamp(torch::Tensor x) {
    float* values = x.data_ptr<float>();
    for (long i = 0, n = x.numel(); i < n; ++i) values[i] = values[i] > 0 ? values[i] : 0;
}""", functions=["clamp"])

class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        product = x @ y
        extension.clamp(product)
        return product
'''


def settings(**fields):
    return EvalSettings(backend="cpp", compile_baseline=False, timing_budget_s=0.1, trials=1, **fields)


def test_a_profile_covers_the_forward_call_and_tells_whose_each_part_is(workers):
    answer = workers.call("profile", TASK, SOURCE, settings())
    assert {k.name: k.custom for k in answer.profile.kernels} == {"aten::matmul": False, "clamp": True}
    assert answer.profile.source == "torch" and answer.profile.launches == 2 and answer.profile.floor_us > 0
    assert "clamp [the submission's own]" in answer.report and "only times" in answer.report


def test_a_final_submission_is_profiled_only_when_asked(workers):
    plain, asked = (
        workers.call("submit", TASK, SOURCE, settings(profile_submission=on)) for on in (False, True)
    )
    assert plain.verdict.status == asked.verdict.status == "correct"
    assert plain.profile is None and asked.profile.launches == 2


def test_a_submission_that_fails_gets_a_verdict_and_no_profile(workers):
    answer = workers.call(
        "profile", TASK, SOURCE.replace("return product", "return product[999]"), settings()
    )
    assert (
        answer.verdict.status == "crashed" and "IndexError" in answer.verdict.error and answer.profile is None
    )


def test_the_roofline_gives_this_problems_work(workers):
    report = workers.call("roofline", TASK, "", settings()).report
    assert f"{3 * 4 * 256**2:,} bytes" in report and f"{2 * 256**3:,} FLOP" in report


@pytest.mark.parametrize("action", ["disassemble", "sanitize"])
def test_a_tool_for_gpus_says_so(workers, action):
    answer = workers.call(action, TASK, SOURCE, settings())
    assert answer.ok and "needs a GPU" in answer.report


def test_ceilings_are_kept_unless_damaged_or_measured_on_a_busy_device(workers, tmp_path, monkeypatch):
    info = workers.station("cpu").info().model_copy(update={"memory_bytes": 1 << 28})
    monkeypatch.setenv("KERNELSWEEP_CACHE_DIR", str(tmp_path))
    ceilings(info, keep=False)
    assert not list(tmp_path.rglob("*.json"))
    first = ceilings(info)
    assert ceilings(info) == first
    (kept,) = tmp_path.rglob("*.json")
    kept.write_text("{")
    assert ceilings(info) != first
