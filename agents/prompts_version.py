"""The version of the prompts: a hash of all the wording that kernelsweep and its plug-ins give a variant."""

import functools
import hashlib
import json
from pathlib import Path

import kernelsweep
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.agents.tools import load_tool
from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.records.settings import EvalSettings

_PACKAGE = Path(kernelsweep.__file__).parent
# The prompts, and what the profiling tools answer.
_TEMPLATE_FOLDERS = ("agents/templates", "evaluator/profiling/templates")
_SCRIPTED_REPLIES = "agents/templates/scripted"


def prompts_version(agent: AgentSettings, settings: EvalSettings) -> str:
    """The variant's own texts are settings, and are stored as such."""
    tools = [load_tool(name).schema() for name in agent.offered_tools()]
    example = None if agent.examples else BACKENDS[settings.backend].example(settings)
    return _digest([templates_digest(_PACKAGE), tools, example])


@functools.cache
def templates_digest(package: Path) -> str:
    """Of their source, so that it covers branches that no sample problem would reach."""
    found = (path for folder in _TEMPLATE_FOLDERS for path in (package / folder).rglob("*"))
    shown = (path for path in found if path.is_file() and package / _SCRIPTED_REPLIES not in path.parents)
    return _digest({path.relative_to(package).as_posix(): path.read_text(encoding="utf-8") for path in shown})


def _digest(wording: object) -> str:
    return hashlib.sha256(json.dumps(wording, sort_keys=True).encode()).hexdigest()[:12]
