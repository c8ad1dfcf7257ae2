"""`kernel-tool`: our tools, from inside an agent's workspace. It starts in the time of a bare Python."""

import argparse
import http.client
import json
import sys
from typing import Any

NAME = "kernel-tool"
PORT = 8641  # every agent has a network of its own
GATEWAY = f"http://127.0.0.1:{PORT}"


def ask_gateway(path: str, body: object) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    answer = json.load(response)
    return answer if response.status == 200 else {"ok": False, "text": answer["error"]["message"]}


def main() -> int:
    if not isinstance(tools := ask_gateway("/tools/list", {}), list):
        sys.exit(tools["text"])
    parser = argparse.ArgumentParser(NAME, description="Build, check and submit kernels.")
    commands = parser.add_subparsers(dest="tool", required=True, metavar="TOOL")
    commands.add_parser("mcp")
    for tool in tools:
        command = commands.add_parser(tool["name"], help=tool["description"].replace("%", "%%"))
        for name, schema in tool["parameters"]["properties"].items():
            if name == "kernel_code":
                command.add_argument(name, metavar="FILE", nargs="?", type=_text_of, help="a Python module")
            elif "enum" in schema:
                command.add_argument(f"--{name}", choices=schema["enum"])
    arguments = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    if (name := arguments.pop("tool")) == "mcp":
        _serve_mcp(tools)
        return 0
    answer = ask_gateway("/tools/call", {"name": name, "arguments": arguments})
    print(answer["text"])
    return 0 if answer["ok"] else 1


def _text_of(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():  # it would stand for the last kernel
        raise argparse.ArgumentTypeError(f"{path} is empty")
    return text


def _serve_mcp(tools: list[dict[str, Any]]) -> None:
    import asyncio

    from kernelsweep.agents.mcp_server import Answer, serve_stdio

    async def call(name: str, arguments: dict[str, Any]) -> Answer:
        return Answer(
            **await asyncio.to_thread(ask_gateway, "/tools/call", {"name": name, "arguments": arguments})
        )

    asyncio.run(serve_stdio(tools, call))


if __name__ == "__main__":
    sys.exit(main())
