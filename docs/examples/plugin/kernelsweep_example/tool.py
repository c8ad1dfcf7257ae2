"""A tool that a model may call."""

from kernelsweep.plugins import Tool, ToolInput, ToolOutput


async def _count(given: ToolInput) -> ToolOutput:
    return ToolOutput(f"{len(given.code.splitlines())} lines")


COUNT_LINES = Tool("count_lines", "Count the module's lines.", _count)
