"""`kernelsweep mcp`: the agent's tools for one problem, over stdio."""

import argparse
from pathlib import Path

from kernelsweep.sweep.commands.extras import require_extra
from kernelsweep.sweep.commands.settings_flags import add_settings_flags, given_settings, words
from kernelsweep.sweep.errors import FINISHED, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", metavar="PROBLEM", type=Path, help="a file or folder, of any format")
    parser.add_argument("--tools", type=words, default="all", metavar="A,B", help="default: all")
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    require_extra("mcp", "mcp")
    import asyncio

    from kernelsweep.agents.settings import AgentSettings
    from kernelsweep.evaluator.evaluator import AsyncEvaluator
    from kernelsweep.evaluator.isolation.level import warn_if_weak
    from kernelsweep.evaluator.local import LocalWorkers, local_settings
    from kernelsweep.problems.discovery import read_problem
    from kernelsweep.sweep.service.mcp_session import McpSession

    try:
        settings, agent = local_settings(**given_settings(args)), AgentSettings(tools=args.tools)
        problem = read_problem(args.problem, settings.device_type)
    except ValueError as error:
        raise UsageError(str(error)) from error
    with LocalWorkers() as workers:
        workers.station(settings.device_type)
        warn_if_weak()
        asyncio.run(McpSession(AsyncEvaluator(workers), problem, settings, agent).serve())
    return FINISHED
