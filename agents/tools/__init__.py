"""The tools that a model may call, and their named sets. A tool is imported only if a variant names it."""

import difflib
from collections.abc import Sequence

from kernelsweep.agents.tools.basic import SUBMIT
from kernelsweep.agents.tools.tool import Tool
from kernelsweep.conf.registry import PluginError, Registry

TOOLS = Registry("tools", Tool)

_DEFAULT = ("get_gpu_specs", "compile_kernel", "run_correctness")
_SETS = {"none": (), "default": _DEFAULT, "profiling": (*_DEFAULT, "ert_roofline", "profile_kernel")}


def resolve_tools(names: Sequence[str]) -> list[str]:
    """The tools that these names of sets and tools stand for, in a fixed order, ending with SUBMIT."""
    sets = {**_SETS, "all": tuple(TOOLS)}
    known = [*sets, *sets["all"]]
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise PluginError(
                f"tools has no {name!r}; did you mean {nearest}? Choose from {', '.join(known)}"
            )
    chosen = {tool for name in names for tool in sets.get(name, [name])} - {SUBMIT.name}
    return [*(name for name in _DEFAULT if name in chosen), *sorted(chosen - set(_DEFAULT)), SUBMIT.name]


def load_tool(name: str) -> Tool:
    tool = TOOLS[name]
    if tool.name != name:
        raise PluginError(
            f"the tool {name!r} calls itself {tool.name!r}; its entry point needs the same name"
        )
    return tool
