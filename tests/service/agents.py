"""What the tests of outside agents share."""

import sys
import textwrap

import pytest

from kernelsweep.evaluator.isolation.level import containment_level

needs_namespaces = pytest.mark.skipif(
    "namespaces" not in containment_level(), reason="outside agents need namespaces"
)

PREAMBLE = f"""#!{sys.executable}
import json, os, socket, subprocess, sys, time, urllib.error, urllib.request


def post(path, **body):
    url = os.environ["OPENAI_BASE_URL"] + path
    try:
        return urllib.request.urlopen(url, json.dumps(body).encode()).read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()


def ask(text):
    return post("/chat/completions", messages=[{{"role": "user", "content": text}}])


def tool(name, code):
    with open("kernel.py", "w") as file:
        file.write(code)
    return subprocess.run(["kernel-tool", name, "kernel.py"], capture_output=True, text=True).stdout
"""


def write_agent(folder, body):
    path = folder / "agent.py"
    path.write_text(PREAMBLE + textwrap.dedent(body))
    path.chmod(0o755)
    return path
