"""What the device is, and what it can do."""

from kernelsweep.agents.tools.tool import Tool, ToolInput, ToolOutput, evaluates


async def _specs(given: ToolInput) -> ToolOutput:
    device = given.evaluator.device
    gpu = device.kind.is_gpu
    facts = {
        "name": device.name,
        "compute_capability": device.arch,
        "memory_bytes": device.memory_bytes,
        "l2_cache_bytes" if gpu else "last_level_cache_bytes": device.cache_bytes,
        "multiprocessors" if gpu else "cores": device.processors,
        "threads_allowed": None if gpu else given.evaluator.settings.cpu_threads,
        **device.specs,
        "driver": device.driver,
        "torch": device.torch_version,
    }
    return ToolOutput("\n".join(f"{name}: {value}" for name, value in facts.items() if value is not None))


SPECS = Tool(
    "get_gpu_specs",
    "Facts about the device that will run the kernel, read from the device itself.",
    _specs,
    takes_code=False,
)
ROOFLINE = Tool(
    "ert_roofline",
    "The memory bandwidth and arithmetic ceilings that were measured on this device.",
    evaluates("roofline"),
    takes_code=False,
)
