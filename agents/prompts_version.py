"""The version of the prompts: a hash of all the wording that kernelsweep and its plug-ins give a variant."""

import functools
import hashlib
import json
from importlib.resources import files

from kernelsweep.agents.settings import AgentSettings
from kernelsweep.agents.tools import load_tool
from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.records.settings import EvalSettings

# The prompts, and what the profiling tools answer.
_PACKAGES_WITH_TEMPLATES = ("kernelsweep.agents", "kernelsweep.evaluator.profiling")


def prompts_version(agent: AgentSettings, settings: EvalSettings) -> str:
    """The variant's own texts are settings, and are stored as such."""
    tools = [load_tool(name).schema() for name in agent.offered_tools()]
    example = None if agent.examples else BACKENDS[settings.backend].example(settings)
    return _digest([_templates_digest(), tools, example])


@functools.cache
def _templates_digest() -> str:
    """Of their source, so that it covers branches that no sample problem would reach."""
    folders = [files(package) / "templates" for package in _PACKAGES_WITH_TEMPLATES]
    found = [file for folder in folders for file in folder.iterdir() if file.is_file()]
    return _digest({file.name: file.read_text(encoding="utf-8") for file in found})


def _digest(wording: object) -> str:
    return hashlib.sha256(json.dumps(wording, sort_keys=True).encode()).hexdigest()[:12]
