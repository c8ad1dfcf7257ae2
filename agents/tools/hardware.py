"""What the device is, and what it can do."""

from kernelsweep.agents.tools.tool import Answer, Request, Tool, evaluates


async def _specs(request: Request) -> Answer:
    device = request.evaluator.device
    gpu = device.type == "cuda"
    facts = {
        "name": device.name,
        "compute_capability": device.arch,
        "memory_bytes": device.memory_bytes,
        "l2_cache_bytes" if gpu else "last_level_cache_bytes": device.cache_bytes,
        "multiprocessors" if gpu else "cores": device.processors,
        "threads_allowed": None if gpu else request.evaluator.settings.cpu_threads,
        **device.specs,
        "driver": device.driver,
        "torch": device.torch_version,
    }
    return Answer("\n".join(f"{name}: {value}" for name, value in facts.items() if value is not None))


SPECS = Tool(
    "get_gpu_specs",
    "Facts about the device that will run the kernel, read from the device itself.",
    _specs,
    sets=("default", "profiling"),
    takes_code=False,
)
ROOFLINE = Tool(
    "ert_roofline",
    "The memory bandwidth and arithmetic ceilings that were measured on this device.",
    evaluates("roofline"),
    sets=("profiling",),
    takes_code=False,
)
