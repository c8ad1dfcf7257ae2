"""What `doctor` looks at. Each finding that is not ok says how to put it right."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.models import missing_key, probe
from kernelsweep.evaluator.build.cache import cache_root
from kernelsweep.evaluator.build.toolchain import find_toolchain, require_toolchain
from kernelsweep.evaluator.isolation.level import containment_level, weakness
from kernelsweep.evaluator.profiling.tools import Unavailable, find_tool
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.settings import BACKENDS
from kernelsweep.evaluator.station import Station, default_device_type
from kernelsweep.sweep.cluster.connection import connected
from kernelsweep.sweep.config.schema import Config

Level = Literal["ok", "warning", "problem"]

LOW_DISK_BYTES, NO_DISK_BYTES = 5 << 30, 1 << 30  # precompiled headers alone take most of a gigabyte
_OPTIONAL_TOOLS = {
    "ncu": "profile_kernel falls back to torch's profiler; install Nsight Compute",
    "compute-sanitizer": "sanitize_kernel cannot run; install the CUDA toolkit",
    "cuobjdump": "disassemble_kernel cannot run; install the CUDA toolkit",
}


@dataclass(frozen=True)
class Finding:
    """A problem stops this config from running. A warning limits what else this machine can do."""

    check: str
    level: Level
    detail: str


def examine(config: Config) -> Iterator[Finding]:
    # On a cluster, other nodes build and measure, and `doctor` is worth running there too.
    needed = set() if config.cluster.address else {variant.backend for variant in config.variants.values()}
    yield from (_compiler(backend, backend in needed) for backend in BACKENDS)
    yield from _devices({BACKENDS[backend] for backend in needed})
    yield _containment()
    yield _disk("cache", cache_root(), "KERNELSWEEP_CACHE_DIR")
    yield _disk("scratch", Path(tempfile.gettempdir()), "TMPDIR")
    yield _disk("runs", Path(config.run_dir or "runs").absolute(), "run_dir")
    if config.cluster.address:
        yield _cluster(config.cluster.address)
    yield from asyncio.run(_endpoints(config.models))


def _compiler(backend: str, needed: bool) -> Finding:
    try:
        require_toolchain(backend)
        tools = find_toolchain(with_cuda=backend == "cuda")
    except HarnessError as error:
        return Finding(f"{backend} backend", "problem" if needed else "warning", str(error))
    nvcc = f"nvcc {'.'.join(map(str, tools.cuda_version))} at {tools.nvcc}, " if tools.cuda_home else ""
    return Finding(f"{backend} backend", "ok", f"{nvcc}compiler {tools.cxx}")


def _devices(needed: set[str]) -> Iterator[Finding]:
    has_gpu = default_device_type() == "cuda"
    if has_gpu:
        yield _station("cuda", "cuda" in needed)
        yield from (_optional_tool(name, loss) for name, loss in _OPTIONAL_TOOLS.items())
    else:
        advice = "none is usable, so only the cpp backend runs here; see nvidia-smi and CUDA_VISIBLE_DEVICES"
        yield Finding("GPU", "problem" if "cuda" in needed else "warning", advice)
    if "cpu" in needed or not has_gpu:
        yield _station("cpu", "cpu" in needed)


def _station(device_type: str, needed: bool) -> Finding:
    """Starts a real judge, which shows that torch, the driver and the device work together."""
    check, station = "GPU" if device_type == "cuda" else "CPU", Station(device_type)
    try:
        device = station.info()
    except HarnessError as error:
        advice = "Check that torch imports, and that it was built for this machine's driver."
        return Finding(check, "problem" if needed else "warning", f"{error} {advice}")
    finally:
        station.close()
    driver = f", driver {device.driver}" if device.driver else ""
    memory = f"{device.memory_bytes / 2**30:.0f} GiB"
    return Finding(check, "ok", f"{device.name}, {memory}{driver}, torch {device.torch_version}")


def _optional_tool(name: str, loss: str) -> Finding:
    try:
        return Finding(name, "ok", find_tool(name))
    except Unavailable:
        return Finding(name, "warning", f"not found, so {loss}")


def _containment() -> Finding:
    try:
        level = containment_level()
    except (HarnessError, OSError) as error:
        return Finding("containment", "problem", f"no confined process can be started: {error}")
    gap = weakness(level)
    return Finding("containment", "warning" if gap else "ok", gap or level)


def _disk(use: str, folder: Path, setting: str) -> Finding:
    check = f"disk for {use}"
    there = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not (there.is_dir() and os.access(there, os.W_OK)):
        return Finding(check, "problem", f"{folder} cannot be written; set {setting} to a folder that can")
    free = shutil.disk_usage(there).free
    detail = f"{free / 2**30:.1f} GiB free at {folder}"
    if free >= LOW_DISK_BYTES:
        return Finding(check, "ok", detail)
    return Finding(
        check, "problem" if free < NO_DISK_BYTES else "warning", f"{detail}; free some, or set {setting}"
    )


def _cluster(address: str) -> Finding:
    try:
        with connected(address):
            from kernelsweep.sweep.cluster.remote import live_nodes

            nodes = live_nodes()
    except HarnessError as error:
        return Finding("cluster", "problem", str(error))
    listed = (f"{n.name} ({n.cpus} cores, {n.gpus} {n.gpu_type or 'GPU'})" for n in nodes)
    return Finding("cluster", "ok", ", ".join(listed))


async def _endpoints(models: Mapping[str, ModelSettings]) -> list[Finding]:
    async def endpoint(name: str, settings: ModelSettings) -> Finding:
        if trouble := missing_key(settings) or await probe(settings):
            return Finding(f"model {name}", "problem", str(trouble))
        return Finding(f"model {name}", "ok", "scripted" if settings.scripted else f"{settings.id} answers")

    return await asyncio.gather(*(endpoint(name, settings) for name, settings in models.items()))
