"""compute-sanitizer: what to ask it, and its findings in the submission's terms."""

import re
from dataclasses import dataclass, field

from kernelsweep.evaluator.profiling.render import fill, short_name
from kernelsweep.evaluator.profiling.tools import Unavailable, find_tool

CHECKS = ("memcheck", "racecheck")
# torch's allocator packs tensors into large blocks, inside which an overrun would go unseen.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

_PREFIX = "========="
_MOST_PRINTED = 200
_MOST_FINDINGS = 8
_MOST_LINES = 8
_FINDING = re.compile(
    r"Invalid |Error: Race|Warning: Race|Out-of-range|Misaligned|Illegal|Stack overflow|Hardware|Trace/"
)
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) (?:error|hazard).*")
_OWN_LINE = re.compile(r"(?:/.*/)?submission\.py:(\d+)")


@dataclass
class Finding:
    lines: list[str]
    quotes: dict[int, str] = field(default_factory=dict)  # the submission's lines that it names


def command(check: str, log_file: str) -> list[str]:
    memory = ("--padding", "4096", "--report-api-errors", "no") if check == "memcheck" else ()
    return [
        *(find_tool("compute-sanitizer"), "--tool", check, *memory),
        *("--show-backtrace", "device", "--print-limit", str(_MOST_PRINTED), "--log-file", log_file),
    ]


def report(check: str, log: str, source: str) -> tuple[str, bool]:
    """The text, and whether it holds a finding. Raises Unavailable if the tool did not do its check."""
    blocks = _blocks(log)
    findings = _findings(blocks, source.split("\n"))
    summary = _SUMMARY.search(log)
    if not findings and (summary is None or int(summary[1])):
        said = next((block[0] for block in blocks if not _SUMMARY.match(block[0])), "nothing")
        raise Unavailable(f"compute-sanitizer did not finish its check; it said: {said[:300]}")
    text = fill("sanitizer", check=check, findings=findings, summary=summary and summary[0])
    return text, bool(findings)


def _blocks(log: str) -> list[list[str]]:
    """A block is a line at the margin and the indented ones after it."""
    blocks: list[list[str]] = []
    for line in log.splitlines():
        text = line.removeprefix(_PREFIX)
        if not line.startswith(_PREFIX) or text.strip() in ("", "COMPUTE-SANITIZER"):
            continue
        if blocks and text.startswith("  "):
            blocks[-1].append(text.strip())
        else:
            blocks.append([text.strip()])
    return blocks


def _findings(blocks: list[list[str]], source: list[str]) -> list[Finding]:
    """One for each kind of fault and place: thousands of threads usually make the same mistake."""
    found: dict[tuple[str, ...], Finding] = {}
    for block in blocks:
        if not _FINDING.match(block[0]) and not any(line.startswith("by thread") for line in block):
            continue
        lines = [_tidy(line) for line in block if not line.startswith("Saved host")][:_MOST_LINES]
        numbers = [int(number) for line in lines for number in _OWN_LINE.findall(line)]
        quotes = {number: source[number - 1].strip()[:200] for number in numbers if 0 < number <= len(source)}
        found.setdefault(
            (lines[0], *(line for line in lines if line.startswith("at "))), Finding(lines, quotes)
        )
    return list(found.values())[:_MOST_FINDINGS]


def _tidy(line: str) -> str:
    line = _OWN_LINE.sub(r"submission.py:\1", re.sub(r"\+0x[0-9a-f]+", "", line))
    return re.sub(r"(?<=\bat )(.+?)(?= in \S+:\d+|$)", lambda name: short_name(name[1]), line, count=1)
