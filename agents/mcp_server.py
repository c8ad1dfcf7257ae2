"""Tools over MCP, on standard input and output."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from kernelsweep import __version__


@dataclass(frozen=True)
class Answer:
    text: str
    ok: bool
    data: dict[str, Any] | None = None


async def serve_stdio(
    functions: Sequence[dict[str, Any]],
    call: Callable[[str, dict[str, Any]], Awaitable[Answer]],
    instructions: str | None = None,
) -> None:
    """Until the client hangs up. Each function has a name, a description and parameters, as OpenAI's do."""
    tools = [
        types.Tool(name=each["name"], description=each["description"], input_schema=each["parameters"])
        for each in functions
    ]

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        answer = await call(params.name, params.arguments or {})
        text = types.TextContent(type="text", text=answer.text.encode(errors="replace").decode())
        return types.CallToolResult(content=[text], structured_content=answer.data, is_error=not answer.ok)

    server = Server(
        "kernelsweep",
        version=__version__,
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())
