"""What a name is in the installed version of a kernel language."""

import asyncio
import functools
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelsweep.agents.tools import lookup_python
from kernelsweep.agents.tools.tool import Tool, ToolInput, ToolOutput
from kernelsweep.evaluator.backends.backend import BACKENDS, HeaderLibrary
from kernelsweep.evaluator.isolation.command import run_confined
from kernelsweep.evaluator.isolation.policy import Policy
from kernelsweep.evaluator.records.base import HarnessError

_NAME = re.compile(r"[A-Za-z]\w{0,99}((\.|::)[A-Za-z]\w{0,99}){0,9}", re.ASCII)
_TIMEOUT_S = 300
_MOST_DECLARATIONS = 6
_MOST_LINES_ABOVE = 20
_MOST_LINES_BELOW = 8


async def _lookup(given: ToolInput) -> ToolOutput:
    name = given.options["name"].strip().removesuffix("()")
    if not _NAME.fullmatch(name):
        return ToolOutput("name must be one public name, such as tl.dot or cute::local_tile.", ok=False)
    evaluator = given.evaluator
    return await asyncio.to_thread(look_up, evaluator.settings.backend, evaluator.device.arch, name)


@functools.lru_cache(maxsize=1024)
def look_up(backend_name: str, arch: str | None, name: str) -> ToolOutput:
    backend = BACKENDS[backend_name]
    libraries = backend.header_libraries(arch)
    if libraries and ("::" in name or not backend.aliases):
        return _in_headers(name, libraries)
    if not backend.packages:
        return ToolOutput(f"The {backend_name} backend has no library to look names up in.", ok=False)
    # A language's package is heavy, and starts compilers and threads, so it is kept out of this process.
    question = json.dumps([name, list(backend.packages), dict(backend.aliases)])
    with tempfile.TemporaryDirectory(prefix="kernelsweep-") as scratch:
        command = [sys.executable, "-P", lookup_python.__file__, question]
        ended = run_confined(command, Policy(Path(scratch)), _TIMEOUT_S)
        if not ended.ok:
            raise HarnessError(f"the process that looks up {name} {ended.describe()}: {ended.output[-1000:]}")
        return ToolOutput(*json.loads(Path(scratch, lookup_python.ANSWER_FILE).read_bytes()))


def _in_headers(name: str, libraries: Sequence[HeaderLibrary]) -> ToolOutput:
    """Searches the text, since no parser copes with these templates. Headers in the name's scope go first."""
    *scopes, last = re.split(r"::|\.", name)
    files = [
        (path.relative_to(folder), path)
        for library in libraries
        for folder in library.folders
        for path in folder.rglob("*")
        if path.suffix in (".h", ".hpp", ".cuh")
    ]
    files.sort(key=lambda file: (-len({*scopes, last.lower()} & {*file[0].parts, file[0].stem}), file[0]))
    found = (
        f"// {shown}\n{text}"
        for shown, path in files
        for text in _declarations(last, path.read_text(encoding="utf-8", errors="replace"))
    )
    if declarations := list(itertools.islice(found, _MOST_DECLARATIONS)):
        return ToolOutput(
            "\n\n".join([f"The first declarations of {last}, in any namespace:", *declarations])
        )
    return ToolOutput(f"The headers declare nothing named {last}.", ok=False)


def _declarations(name: str, header: str) -> Iterator[str]:
    """Each with the comment and template parameters above it, as far as its body."""
    if name not in header:
        return
    # The libraries write a function's result before its name, or else alone on the line above.
    result = r"(?:[\w:]+(?:<[^;]*>)?[ *&]+)"
    declares = re.compile(
        rf".*\b(?:struct|class|using|concept|enum) {name}\b|\s*(?!return |else |\*){result}+{name}\(|{name}\("
    )
    lines = header.splitlines()
    for at, line in enumerate(lines):
        if name in line and declares.match(line):
            above = reversed(lines[max(at - _MOST_LINES_ABOVE, 0) : at])
            lead = list(
                itertools.takewhile(lambda text: text.strip() and text.strip()[-1] not in ";{}", above)
            )
            rest = re.split(r"[{;]", "\n".join(lines[at : at + _MOST_LINES_BELOW]), maxsplit=1)[0]
            yield "\n".join([*reversed(lead), rest.rstrip()])


LOOKUP = Tool(
    "lookup_api",
    "The signature and documentation of a name in the installed version of the kernel language, such as "
    "tl.dot, T.gemm or cute::local_tile. A module's name lists its members. For a name that does not exist, "
    "it gives the nearest that do.",
    _lookup,
    takes_code=False,
    options={"name": ()},
)
