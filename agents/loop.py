"""The episode loop: work out the next event from the journal, make it durable, and go on."""

import asyncio
import time
from collections.abc import Sequence

from kernelsweep.agents import prompts, transcript
from kernelsweep.agents.dispatch import answer_call
from kernelsweep.agents.events import Event, Failed, Finished, Notice, StopReason
from kernelsweep.agents.limits import allowance
from kernelsweep.agents.outcome import Outcome, bad_problem, effort, fold, unusable_because
from kernelsweep.agents.progress import Progress
from kernelsweep.agents.protocols import Evaluator, Gate, Model, ProviderError, Recorder
from kernelsweep.agents.retry import request_reply
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.agents.tools import resolve_tools
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import BadProblem, HarnessError


async def run_episode(
    *,
    past: Sequence[Event],
    record: Recorder,
    model: Model,
    evaluator: Evaluator,
    audit: Audit,
    settings: AgentSettings,
    gate: Gate,
) -> Outcome:
    """Plays on from `past`, which is empty for a new episode.

    A fault of ours or the provider's is journaled and gives the status `error`; calling again goes on from
    there. Halted, cancellation and whatever `record` raises pass through, and leave the episode resumable.
    """
    progress = Progress(past)
    player = _Player(progress, model, evaluator, audit, settings, gate)
    origin = time.monotonic() - max((event.elapsed_s for event in past), default=0.0)
    while not progress.finished:
        try:
            event = await player.next_event()
        except BadProblem as error:
            event = bad_problem(str(error))
        except (ProviderError, HarnessError) as error:
            event = Failed(
                cause=error.cause if isinstance(error, ProviderError) else "harness", error=str(error)
            )
        event = event.model_copy(update={"elapsed_s": time.monotonic() - origin})
        await asyncio.shield(record(event))  # a stop must not lose a reply that was paid for
        progress.add(event)
        if isinstance(event, Failed):
            break
    return fold(progress.events)


class _Player:
    def __init__(
        self,
        progress: Progress,
        model: Model,
        evaluator: Evaluator,
        audit: Audit,
        settings: AgentSettings,
        gate: Gate,
    ) -> None:
        self.progress, self.model, self.evaluator = progress, model, evaluator
        self.audit, self.settings, self.gate = audit, settings, gate
        gpu = evaluator.device.type == "cuda"
        self.tools = {tool.name: tool for tool in resolve_tools(settings.tools) if gpu or not tool.needs_gpu}

    async def next_event(self) -> Event:
        progress = self.progress
        if not progress.started:
            return self._open()
        if ending := progress.ending():
            return ending
        left = allowance(self.settings, [effort([turn.reply, *turn.results]) for turn in progress.turns])
        call = progress.next_call(self.tools, last_chance=left.turns <= 0)
        if call and left.tool_calls > 0:
            return await answer_call(call, self.tools, self.evaluator, progress)
        if left.exhausted:
            return await self._wind_up(left.exhausted)
        if progress.turns and not (turn := progress.turns[-1]).noticed and (turn.useless or left.low):
            text = prompts.notice(useless=turn.useless, left=left, tool_calling=progress.tool_calling)
            return Notice(turn=turn.reply.turn, text=text)
        return await self._ask()

    def _open(self) -> Event:
        if not self.audit.usable:
            return bad_problem(unusable_because(self.audit))
        tools = list(self.tools.values())
        return prompts.opening(self.evaluator, self.audit, self.settings, tools, self.model.tool_calling)

    async def _ask(self) -> Event:
        events, started, turns = self.progress.events, self.progress.started, len(self.progress.turns)
        assert started
        try:
            reply = await request_reply(self.model, self.gate, transcript.messages(events), started.tools)
        except ProviderError as error:
            # A prompt that does not fit before the model has said a word is not the model's failure.
            if error.cause != "context" or not turns:
                raise
            return transcript.next_trim(events, turns) or await self._wind_up("context")
        return reply.model_copy(update={"turn": turns + 1})

    async def _wind_up(self, reason: StopReason) -> Finished:
        code = self.progress.last_passed_code
        evaluation = await self.evaluator.call("submit", code) if code else None
        return Finished(stop_reason=reason, kernel_code=code, evaluation=evaluation)
