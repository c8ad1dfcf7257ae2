"""An episode: open it, run its strategy, and submit. A fresh one is a resume of an empty journal."""

import contextlib
from collections.abc import Sequence
from typing import Any

from kernelsweep.agents import prompts
from kernelsweep.agents.branch import Branch, Ended
from kernelsweep.agents.context import Context
from kernelsweep.agents.events import Event, Failed, Finished, Message, Reply
from kernelsweep.agents.limits import Allowance
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.outcome import Outcome, bad_problem, outcome_of
from kernelsweep.agents.player import Player
from kernelsweep.agents.protocols import Gate, Halted, Model, OpenGate, ProviderError, Recorder
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.agents.strategies.strategy import Strategy
from kernelsweep.agents.submission import submit
from kernelsweep.evaluator.episode import ProblemEvaluator
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import BadProblem, HarnessError


async def run_episode(
    *,
    past: Sequence[Event],
    record: Recorder,
    model: Model,
    evaluator: ProblemEvaluator,
    audit: Audit,
    settings: AgentSettings,
    gate: Gate,
    seed: str = "",
) -> Outcome:
    """Plays on from `past`. `seed` is for the strategy's random choices, and must be the same on a resume.

    A fault of ours, a plug-in's or the provider's is journaled and gives the status `error`; calling again
    goes on from there. Halted and cancellation pass through, and leave the episode resumable.
    """
    player = Player(past, record, model, evaluator, settings, gate, seed)
    if not player.history.ending:
        ending: Finished | Failed
        try:
            ending = await _play(player, audit, model.tool_calling)
        except Halted:
            raise
        except BadProblem as error:
            ending = bad_problem(str(error))
        except ProviderError as error:
            ending = Failed(cause=error.cause, error=str(error))
        except HarnessError as error:
            ending = Failed(cause="harness", error=str(error))
        except Exception as error:  # a strategy or a tool from another package can raise anything
            ending = Failed(cause="harness", error=f"{type(error).__name__}: {error}")
        await player.journal(ending)
    return outcome_of(player.history)


async def _play(player: Player, audit: Audit, tool_calling: bool) -> Finished:
    evaluator, settings = player.evaluator, player.settings
    if not (player.history.started or audit.usable):
        return bad_problem(audit.reason)
    player.tools = settings.load_tools(evaluator.device)
    branch = Branch(Allowance.of(settings))
    given = settings.start_kernel(evaluator.problem)
    if given and not given.is_foreign(evaluator.settings):
        step = await player.evaluate(branch.next_id(), "measure", given.code, None, turn=0, origin="start")
        branch.add_step(step)
        player.start = branch.last_kernel
    task = prompts.Task(evaluator.problem, evaluator.settings, evaluator.device, audit, player.start)
    if player.model.settings.agent:
        from kernelsweep.agents.outside import episode  # it imports an HTTP server

        return await submit(player, branch, await episode.play(player, branch, task))
    if not player.history.started:
        await player.journal(prompts.opening(task, settings, tool_calling))
    strategy = settings.configured_strategy
    assert isinstance(strategy, Strategy)
    try:
        await strategy.run(Context(player, branch))
    except Ended as ended:
        return await submit(player, branch, ended)
    return await submit(player, branch, Ended(branch.left.exhausted or "done"))


async def first_request(
    evaluator: ProblemEvaluator, audit: Audit, settings: AgentSettings, model: Model
) -> tuple[list[Message], list[dict[str, Any]]]:
    """The messages and tool schemas that an episode would send first. The model is not asked.

    The evaluator is called only to measure a kernel that the variant starts from. Raises HarnessError if the
    episode would end before any request.
    """
    catcher = _RequestCatcher(model.settings, model.tool_calling)

    async def forget(event: Event) -> None:
        pass

    with contextlib.suppress(Halted):
        rules: dict[str, Any] = {"audit": audit, "settings": settings, "gate": OpenGate()}
        outcome = await run_episode(past=[], record=forget, model=catcher, evaluator=evaluator, **rules)
        raise HarnessError(
            f"the episode would end as {outcome.status} with no request. {outcome.error or ''}"
        )
    return catcher.requests[0]


class _RequestCatcher:
    def __init__(self, settings: ModelSettings, tool_calling: bool) -> None:
        self.settings, self.tool_calling = settings, tool_calling
        self.requests: list[tuple[list[Message], list[dict[str, Any]]]] = []

    async def complete(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> Reply:
        self.requests.append((list(messages), list(tools)))
        raise Halted
