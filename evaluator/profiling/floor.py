"""The roofline floor, and `sol_score`: that floor over the measured time."""

from kernelsweep.evaluator.profiling.ceilings import Ceilings
from kernelsweep.evaluator.profiling.work import RequiredWork
from kernelsweep.evaluator.records.settings import EvalSettings

# The floor is reported only if counting all the work that may be avoidable raises it by at most this factor.
_MAX_DOUBT = 1.25
# The ceilings are measurements too, and a very good kernel can pass them by a little.
_CEILING_ERROR = 1.15


def floor_us(work: RequiredWork | None, ceilings: Ceilings, settings: EvalSettings) -> float | None:
    if work is None or not work.countable or not work.bytes:
        return None
    gflops = _arithmetic_ceiling(work, ceilings.gflops, settings)

    def time_us(moved: int, flops: int) -> float:
        return max(moved / ceilings.bandwidth_gb_s, flops / gflops) / 1000

    least = time_us(work.bytes, work.flops)
    most = time_us(work.bytes + work.doubtful_bytes, work.flops + work.doubtful_flops)
    return least if most <= _MAX_DOUBT * least else None


def _arithmetic_ceiling(work: RequiredWork, gflops: dict[str, float], settings: EvalSettings) -> float:
    if work.narrowest_float == 1:
        return 2 * gflops["bf16"]  # none is measured for fp8, whose tensor cores do twice the work
    if settings.precision_spec.dtype:
        kind = settings.precision
    else:
        kind = "fp32" if work.narrowest_float == 4 else "bf16"
    return gflops["tf32" if kind == "fp32" and settings.tf32 and "tf32" in gflops else kind]


def sol_score(floor: float | None, time_us: float) -> float | None:
    """A correct kernel far below the floor has found a cheaper algorithm, so the floor was not known."""
    if floor is None or floor > _CEILING_ERROR * time_us:
        return None
    return min(floor / time_us, 1.0)
