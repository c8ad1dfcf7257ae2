"""Nsight Compute: what to ask it, and how to read its answer."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernelsweep.evaluator.devices.torch_internals import demangle
from kernelsweep.evaluator.profiling.tools import LOG_FILE, find_tool
from kernelsweep.evaluator.records.profile import Stall

MOST_LAUNCHES = 12  # each is replayed a dozen times
_MAX_CHOSEN = 6
_SECTOR_BYTES = 32

_SHARES = {
    "dram_pct": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "memory_pct": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "compute_pct": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor_pct": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "occupancy_pct": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "max_occupancy_pct": "sm__maximum_warps_per_active_cycle_pct",
    "sector_use_pct": "smsp__sass_average_data_bytes_per_sector_mem_global.pct",
}
_VALUES = {
    "time_ns": "gpu__time_duration.sum",
    "waves": "launch__waves_per_multiprocessor",
    "registers": "launch__registers_per_thread",
    "static_shared": "launch__shared_mem_per_block_static",
    "dynamic_shared": "launch__shared_mem_per_block_dynamic",
    "l1_hits": "l1tex__t_sectors_lookup_hit.sum",
    "l1_misses": "l1tex__t_sectors_lookup_miss.sum",
    "l2_hits": "lts__t_sectors_lookup_hit.sum",
    "l2_misses": "lts__t_sectors_lookup_miss.sum",
    "load_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "loads": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    "store_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "stores": "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    "local_sectors": "l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum",
    "conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "shared_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
}
# In a tie the first is named: nothing that a kernel does can lift the hardware's own limit.
_LIMITERS = {
    "the number of warps": "launch__occupancy_limit_warps",
    "registers": "launch__occupancy_limit_registers",
    "shared memory": "launch__occupancy_limit_shared_mem",
    "the number of blocks": "launch__occupancy_limit_blocks",
}
# Which of these exist differs from card to card.
_STALL = r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio"
_DRAM = r"dram__bytes_(op_)?(read|write)\.sum"  # Blackwell's have the `op_`
_SCALAR = r"smsp__sass_thread_inst_executed_op_([fhd])(add|mul|fma)_pred_on\.sum"
_TENSOR = r"sm__ops_path_tensor_src_(fp16|bf16|tf32|fp64|fp8|int8)(_dst_fp16|_dst_fp32)?\.sum"


class Launch(NamedTuple):
    name: str
    figures: dict[str, Any]  # fields of KernelProfile
    arithmetic: str  # the kind of most of its operations; not every kind has a measured ceiling


def command(only: Sequence[str] = ()) -> list[str]:
    """Profiles every launch, or the first launch of each of the leading functions in `only`."""
    chosen = "|".join(name for name in only[:_MAX_CHOSEN] if name.isidentifier())
    patterns = [f"regex:^{pattern}$" for pattern in (_STALL, _SCALAR, _TENSOR, _DRAM)]
    metrics = [*_SHARES.values(), *_VALUES.values(), *_LIMITERS.values(), *patterns]
    return [
        find_tool("ncu"),
        *("--clock-control", "none"),  # its default would lock the card's clocks
        *("--config-file", "off", "--profile-from-start", "off", "--launch-count", str(MOST_LAUNCHES)),
        *(("--kernel-name-base", "mangled", "--kernel-id", f"::regex:.*({chosen}).*:1") if chosen else ()),
        *("--csv", "--page", "raw", "--print-units", "base", "--print-kernel-base", "mangled"),
        *("--log-file", LOG_FILE, "--metrics", ",".join(metrics)),
    ]


def read_launches(log: str) -> list[Launch]:
    rows = csv.DictReader(line for line in log.splitlines() if line.startswith('"'))
    launches = (_launch(row) for row in rows if row.get("Kernel Name"))
    return [launch for launch in launches if launch.figures["profiled_time_us"]]


def explain_failure(log: str) -> str:
    if "ERR_NVGPUCTRPERM" in log:
        return "this user may not read the GPU's counters (ERR_NVGPUCTRPERM)"
    errors = [
        said for kind in ("ERROR", "WARNING") for said in re.findall(f"^=={kind}== (.*)", log, re.MULTILINE)
    ]
    return f"ncu said: {errors[0][:300].rstrip('.')}" if errors else "ncu recorded no kernel"


def _launch(row: dict[str, str]) -> Launch:
    numbers = {metric: number for metric, text in row.items() if (number := _number(text)) is not None}
    got = {name: numbers.get(metric) for name, metric in _VALUES.items()}
    limits = {name: numbers[metric] for name, metric in _LIMITERS.items() if metric in numbers}
    flops = _flops(numbers)
    dram = {match[2]: value for match, value in _matching(_DRAM, numbers)}
    figures = {
        # A share is put together from several replays, so at the very top it can overshoot a little.
        **{field: min(numbers[metric], 100.0) for field, metric in _SHARES.items() if metric in numbers},
        "profiled_time_us": _ratio(got["time_ns"], 1000),
        "grid": _dimensions(row.get("Grid Size")),
        "block": _dimensions(row.get("Block Size")),
        "waves": got["waves"],
        "registers": _total(got["registers"]),
        "shared_memory_bytes": _total(got["static_shared"], got["dynamic_shared"]),
        "occupancy_limiter": min(limits, key=limits.__getitem__, default=None),
        "l1_hit_pct": _share(got["l1_hits"], _total(got["l1_hits"], got["l1_misses"])),
        "l2_hit_pct": _share(got["l2_hits"], _total(got["l2_hits"], got["l2_misses"])),
        "load_sectors_per_request": _ratio(got["load_sectors"], got["loads"]),
        "store_sectors_per_request": _ratio(got["store_sectors"], got["stores"]),
        "bank_conflict_pct": _share(got["conflicts"], got["shared_wavefronts"]),
        "local_store_bytes": _total(got["local_sectors"] and got["local_sectors"] * _SECTOR_BYTES),
        "dram_bytes": _total(dram.get("read"), dram.get("write")),
        "flops": sum(flops.values()) if flops else None,
        "stalls": _stalls(numbers),
    }
    if not (got["loads"] or got["stores"]):
        figures["sector_use_pct"] = None
    arithmetic = max(flops, key=flops.__getitem__) if any(flops.values()) else "fp32"
    return Launch(demangle(row["Kernel Name"]), figures, arithmetic)


def _stalls(numbers: dict[str, float]) -> list[Stall]:
    """Shares of one total, rounded down, so that they cannot add up to more than all of it."""
    cycles = {match[1]: value for match, value in _matching(_STALL, numbers)}
    total = sum(cycles.values())
    cycles.pop("selected", None)  # a warp that issues is not stalled
    top = sorted(cycles, key=cycles.__getitem__, reverse=True)[:5]
    return [
        Stall(reason=name, share_pct=math.floor(1000 * cycles[name] / total) / 10)
        for name in top
        if cycles[name]
    ]


def _flops(numbers: dict[str, float]) -> dict[str, float]:
    flops: dict[str, float] = {}
    for match, count in _matching(_SCALAR, numbers):
        kind, lanes = {"f": ("fp32", 1), "d": ("fp64", 1), "h": ("half2", 2)}[match[1]]
        flops[kind] = flops.get(kind, 0) + count * lanes * (2 if match[2] == "fma" else 1)
    for match, count in _matching(_TENSOR, numbers):
        if not match[2] or f"sm__ops_path_tensor_src_{match[1]}.sum" not in numbers:  # or it counts twice
            flops[match[1]] = flops.get(match[1], 0) + count
    return flops


def _matching(pattern: str, numbers: dict[str, float]) -> Iterator[tuple[re.Match[str], float]]:
    return ((match, value) for name, value in numbers.items() if (match := re.fullmatch(pattern, str(name))))


def _number(text: object) -> float | None:
    try:
        number = float(str(text).replace(",", ""))
    except ValueError:
        return None
    return number if 0 <= number < 2**63 else None


def _dimensions(text: str | None) -> list[int] | None:
    return [int(size) for size in re.findall(r"\d{1,10}", text or "")[:3]] or None


def _total(*parts: float | None) -> int | None:
    return None if None in parts else round(sum(part or 0 for part in parts))


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _share(part: float | None, whole: float | None) -> float | None:
    ratio = _ratio(part, whole)
    return None if ratio is None else min(100 * ratio, 100.0)
