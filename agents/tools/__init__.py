"""The tools that a model may call, and their named sets. A new tool is a `Tool` listed in TOOLS."""

import difflib
from collections.abc import Sequence

from kernelsweep.agents.tools.basic import CHECK, COMPILE, SUBMIT
from kernelsweep.agents.tools.hardware import ROOFLINE, SPECS
from kernelsweep.agents.tools.inspection import DISASSEMBLE, PROFILE, SANITIZE
from kernelsweep.agents.tools.static_check import STATIC_CHECK
from kernelsweep.agents.tools.tool import Tool

__all__ = ["CHECK", "SUBMIT", "TOOLS", "Tool", "resolve_tools"]

TOOLS = {
    tool.name: tool
    for tool in (SPECS, ROOFLINE, STATIC_CHECK, COMPILE, CHECK, PROFILE, DISASSEMBLE, SANITIZE, SUBMIT)
}


def resolve_tools(names: Sequence[str]) -> list[Tool]:
    """The tools that these names of sets and tools stand for, in a fixed order, ending with SUBMIT."""
    known = ["none", "all", *sorted({name for tool in TOOLS.values() for name in tool.sets}), *TOOLS]
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ValueError(f"tools has no {name!r}; did you mean {nearest}? Choose from {', '.join(known)}")
    return [tool for tool in TOOLS.values() if tool is SUBMIT or {tool.name, "all", *tool.sets} & set(names)]
