"""SASS or PTX, with registers and spills, from built libraries and Triton's cubins."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelsweep.evaluator.devices.torch_internals import demangle
from kernelsweep.evaluator.isolation.command import run_confined
from kernelsweep.evaluator.isolation.policy import Policy
from kernelsweep.evaluator.profiling.render import fill
from kernelsweep.evaluator.profiling.tools import Unavailable, find_tool, read_untrusted

FORMATS = ("sass", "ptx")

_MAX_BINARIES = 16
_MAX_KERNELS = 12
_LISTING_CHARACTERS = 10_000
_TIMEOUT_S = 60
_RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;")
_OPCODE = re.compile(r"\w+ (?:@\S+ )?(\w+)")
_PTX_NOISE = re.compile(r"\s*(\.loc\b|\.file\b|//|\$L__(tmp|func)|$)")


@dataclass
class DisassembledKernel:
    name: str
    registers: int
    stack_bytes: int
    shared_bytes: int
    opcodes: Counter[str]
    listing: list[str]


def disassemble(binaries: Sequence[Path], form: str, folder: Path) -> str:
    """The binaries lie under `folder`. They are untrusted, so only confined programs open them."""
    kernels = [kernel for binary in binaries[:_MAX_BINARIES] for kernel in _kernels(binary, form, folder)]
    kernels.sort(key=lambda kernel: -kernel.opcodes.total())
    shown = kernels[:_MAX_KERNELS]
    # Short listings are fitted first, so that the characters which they do not use go to the longer ones.
    room = _LISTING_CHARACTERS
    for done, kernel in enumerate(reversed(shown)):
        kernel.listing = _fit(kernel.listing, room // (len(shown) - done))
        room -= sum(len(line) + 1 for line in kernel.listing)
    more = len(kernels) > len(shown) or len(binaries) > _MAX_BINARIES
    return fill("disassembly", kernels=shown, form=form, more=more)


def _kernels(binary: Path, form: str, folder: Path) -> list[DisassembledKernel]:
    dump = _output([find_tool("cuobjdump"), "-res-usage", "-sass", binary], folder)
    sass = {name: _instructions(body) for name, body in _sections(r"Function : (\S+)", dump).items()}
    listings = sass if form == "sass" else _ptx(binary, folder)
    resources = {name: figures for name, *figures in _RESOURCES.findall(dump)}
    return [
        DisassembledKernel(
            name=demangle(name),
            registers=int(registers),
            stack_bytes=int(stack),
            shared_bytes=int(shared),
            opcodes=Counter(found[1] for line in sass[name] if (found := _OPCODE.match(line))),
            listing=listings.get(name, []),
        )
        for name, (registers, stack, shared) in resources.items()
        if name in sass
    ]


def _instructions(body: str) -> list[str]:
    return [f"{address} {text}" for address, text in _INSTRUCTION.findall(body) if text != "NOP"]


def _ptx(binary: Path, folder: Path) -> dict[str, list[str]]:
    if binary.suffix == ".cubin":  # Triton keeps the PTX beside it
        if not binary.with_suffix(".ptx").exists():
            raise Unavailable("this language's compiler keeps no PTX, so ask for sass")
        text = _output(["cat", binary.with_suffix(".ptx")], folder)
    else:
        text = _output([find_tool("cuobjdump"), "-ptx", binary], folder)
    listings = {}
    for name, body in _sections(r"\.entry ([\w$]+)", text).items():
        code = re.split(r"^\s*(?:\.section|\.visible|Fatbin )", body.partition("{")[2], flags=re.MULTILINE)[0]
        lines = (line.partition("//")[0] for line in code.splitlines() if not _PTX_NOISE.match(line))
        listings[name] = [" ".join(line.split()) for line in lines if line.strip() not in ("{", "}")]
    return listings


def _sections(heading: str, text: str) -> dict[str, str]:
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _fit(lines: list[str], characters: int) -> list[str]:
    for count, line in enumerate(lines):
        characters -= len(line) + 1
        if characters < 0:
            return [*lines[:count], f"... and {len(lines) - count:,} more lines"]
    return lines


def _output(argv: list[str | Path], folder: Path) -> str:
    """The output goes through a file, since a large listing is more than a confined process may print."""
    tools = [os.path.dirname(find_tool(name)) for name in ("cuobjdump", "nvdisasm")]
    with tempfile.TemporaryDirectory(prefix="kernelsweep-") as scratch:
        search = os.pathsep.join([*tools, os.defpath])
        policy = Policy(Path(scratch), readable=[folder, *tools], env={"PATH": search})
        ended = run_confined(["sh", "-c", '"$@" > listing', "sh", *argv], policy, _TIMEOUT_S)
        if not ended.ok and "does not contain device code" not in ended.output:
            raise Unavailable(f"{Path(argv[0]).name} {ended.describe()}: {ended.output.strip()[-300:]}")
        return read_untrusted(Path(scratch, "listing"))
