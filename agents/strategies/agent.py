"""One conversation, in which the model calls tools until it submits."""

import json
from typing import ClassVar, Literal

from kernelsweep.agents.context import Context
from kernelsweep.agents.dispatch import written_kernel
from kernelsweep.agents.events import Reply, ToolCall
from kernelsweep.agents.history import passed
from kernelsweep.agents.strategies.strategy import Strategy
from kernelsweep.agents.tools.basic import CHECK, SUBMIT
from kernelsweep.agents.tools.measure import MEASURE


class Agent(Strategy):
    submit: ClassVar[Literal["last", "best"]] = "last"

    async def run(self, context: Context) -> None:
        reply = None
        while True:
            reply = await context.ask(after=reply)
            for call in reply.calls:
                await context.use_tool(reply, call)
            if not reply.calls:
                await _use_code_block(context, reply)
            await context.remind(reply)

    def tools(self, named: list[str]) -> list[str]:
        return named

    def at_once(self, max_turns: int) -> int:
        return 1


async def _use_code_block(context: Context, reply: Reply) -> None:
    """A kernel in the reply's text goes to the tool that the model would have called."""
    if not (arguments := written_kernel(reply, context.problem, takes_edits=True)):
        return
    final = context.settings.first_pass_is_final
    checking = [tool.name for tool in (MEASURE, CHECK) if tool.name in context.tools]
    name = checking[0] if checking and (context.turns_left or not final) else SUBMIT.name
    result = await context.use_tool(reply, ToolCall(id=None, name=name, arguments=json.dumps(arguments)))
    if passed(result.evaluation) and final and not context.tool_calling:
        await context.use_tool(reply, ToolCall(id=None, name=SUBMIT.name))
