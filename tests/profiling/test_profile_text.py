"""From ncu's table to what a model reads."""

import csv
import io
import random

import pytest
from pydantic import ValidationError

from kernelsweep.evaluator.profiling import ncu
from kernelsweep.evaluator.profiling.ceilings import Ceilings
from kernelsweep.evaluator.profiling.diagnosis import diagnose, kernels_of, with_counters
from kernelsweep.evaluator.profiling.energy import mean_power_w
from kernelsweep.evaluator.profiling.render import describe_change, render
from kernelsweep.evaluator.records.profile import KernelProfile, Profile
from kernelsweep.evaluator.transfer.messages import Activity, Trace

CARD = Ceilings(bandwidth_gb_s=1000, gflops={"fp32": 10_000, "fp16": 100_000})
STALLS = ("long_scoreboard", "selected", "wait", "barrier", "drain", "misc", "membar")


def table(*rows):
    """As `ncu --csv --page raw` writes it: chatter, names, units, then a row for each launch."""
    text = io.StringIO("==PROF== Connected to process 5\n")
    text.seek(0, 2)
    writer = csv.DictWriter(text, list(rows[0]), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows([{"gpu__time_duration.sum": "ns"}, *rows])
    return text.getvalue()


def row(**more):
    return {
        "Kernel Name": "_Z3addILi4EEvPf",
        "Grid Size": "(64, 2, 1)",
        "gpu__time_duration.sum": "20,000",
        "dram__bytes_read.sum": "6000000",
        "dram__bytes_write.sum": "4000000",
        "lts__t_sectors_lookup_hit.sum": "30",
        "lts__t_sectors_lookup_miss.sum": "90",
        "l1tex__t_sectors_lookup_hit.sum": "n/a",
        "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum": "1000",
        "sm__ops_path_tensor_src_fp16.sum": "5000",
        "sm__ops_path_tensor_src_fp16_dst_fp32.sum": "5000",
        **more,
    }


def kernel(name="add", time_us=100, **figures):
    return KernelProfile(name=name, custom=True, time_us=time_us, **figures)


def profile(*kernels):
    return Profile(
        source="ncu", kernels=kernels, time_us=sum(k.time_us for k in kernels), launches=len(kernels)
    )


def test_counters_are_of_one_launch_and_never_summed():
    shorter = row(**{"gpu__time_duration.sum": "1000", "lts__t_sectors_lookup_hit.sum": "900"})
    launches = ncu.read_launches(table(shorter, row(), shorter))
    found = with_counters(kernel("void add<4>(float*)", launches=3), launches, CARD)
    assert (found.profiled_time_us, found.l2_hit_pct, found.l1_hit_pct, found.grid) == (
        20,
        25,
        None,
        [64, 2, 1],
    )
    assert (found.flops, found.ridge_flops_per_byte, found.roofline_pct) == (7000, 100, 50)
    assert "under the bandwidth roof, at 50% of it" in render(profile(found))
    assert with_counters(kernel("another"), launches, CARD).profiled_time_us is None


@pytest.mark.parametrize(("dram_bytes", "share"), [("5000000", 50), ("0", 0)])
def test_a_copy_lies_under_the_bandwidth_roof(dram_bytes, share):
    counters = {f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum": "0" for op in ("dadd", "ffma")}
    counters |= {f"dram__bytes_{way}.sum": dram_bytes for way in ("read", "write")}
    copy = {name: value for name, value in row().items() if "_op" not in name} | counters
    found = with_counters(kernel("void add<4>(float*)"), ncu.read_launches(table(copy)), CARD)
    assert f"under the bandwidth roof, at {share}% of it" in render(profile(found))


def test_no_reading_gives_a_share_outside_0_to_100(monkeypatch):
    monkeypatch.setattr(ncu, "find_tool", str)
    metrics = [name for name in ncu.command()[-1].split(",") if not name.startswith("regex:")]
    metrics += [f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio" for reason in STALLS]
    draw = random.Random(0)
    for _ in range(200):
        odd = {
            name: draw.choice(["n/a", "nan", "-1", 0, 1e30, *[draw.uniform(0, 500)] * 9]) for name in metrics
        }
        found = with_counters(kernel("void add<4>(float*)"), ncu.read_launches(table(row(**odd))), CARD)
        assert KernelProfile(**found.model_dump()) == found and render(profile(found))
        assert len(found.stalls) <= 5 and "selected" not in [stall.reason for stall in found.stalls]
    with pytest.raises(ValidationError, match="l2_hit_pct"):
        kernel(l2_hit_pct=479)


def test_ncu_is_told_to_leave_the_clocks_alone(monkeypatch):
    monkeypatch.setattr(ncu, "find_tool", str)
    assert "--clock-control none" in " ".join(ncu.command(["add"]))


@pytest.mark.parametrize(
    "figures, bottleneck, hint",
    [
        ({"dram_pct": 90, "memory_pct": 90}, "memory", "fewer bytes"),
        ({"memory_pct": 70, "sector_use_pct": 12, "load_sectors_per_request": 32}, "uncoalesced", "adjacent"),
        ({"compute_pct": 85, "sector_use_pct": 12, "load_sectors_per_request": 1}, "compute", "instructions"),
        ({"dram_pct": 62, "memory_pct": 90, "bank_conflict_pct": 92}, "cache", "bank conflicts"),
        ({"waves": 0.1}, "latency", "more blocks"),
        ({"profiled_time_us": 2}, "launch", "fuse"),
    ],
)
def test_the_bottleneck_and_the_first_hint_follow_from_the_figures(figures, bottleneck, hint):
    idle = {"profiled_time_us": 100, "dram_pct": 5, "memory_pct": 5, "compute_pct": 5}
    found = diagnose(kernel(**idle | figures), 1000, None)
    assert found.bottleneck == bottleneck and hint in found.hints[0]


def test_one_slow_trace_does_not_move_a_kernels_time():
    def trace(time_us):
        activities = [Activity(name="add", time_us=time_us)] * 2 + [Activity(name="gemm", time_us=50)]
        return Trace(activities=activities, complete=True, peak_bytes=0)

    found = kernels_of([trace(10), trace(900), trace(11)], lambda activity: activity.name == "add")
    assert [(k.name, k.time_us, k.launches, k.custom) for k in found] == [
        ("gemm", 50, 1, False),
        ("add", 22, 2, True),
    ]


def test_a_change_is_shown_and_noise_is_not():
    before = profile(kernel(dram_pct=50, registers=32))
    assert "no change" in describe_change(before, profile(kernel(time_us=103, dram_pct=53, registers=32)))
    assert "no change" in describe_change(profile(kernel(time_us=2)), profile(kernel(time_us=2.6)))
    change = describe_change(before, profile(kernel("add_v2", time_us=60, dram_pct=83, registers=40)))
    assert all(words in change for words in ("(-40%)", "50% -> 83%", "registers 32 -> 40", "gone: add"))


def test_power_needs_several_ticks_of_the_counter():
    ticks = [(10 + 0.1 * tick, 5000 + 30_000 * tick) for tick in range(6)]
    assert mean_power_w(ticks) == pytest.approx(300)
    assert mean_power_w(ticks[:3]) is None


def test_ncus_error_is_not_hidden_by_an_earlier_warning():
    assert ncu.explain_failure("==WARNING== Clocks are free.\n==ERROR== No driver.") == "ncu said: No driver"
