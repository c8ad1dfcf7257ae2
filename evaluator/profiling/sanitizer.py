"""compute-sanitizer: what to ask it, and its findings in the submission's terms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelsweep.evaluator.profiling.render import fill
from kernelsweep.evaluator.profiling.tools import LOG_FILE, Unavailable, find_tool
from kernelsweep.evaluator.records.build import Extension

CHECKS = ("memcheck", "racecheck")
# torch's allocator packs tensors into large blocks, inside which an overrun would go unseen.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

_PREFIX = "========="
_MAX_PRINTED = 200
_MAX_FINDINGS = 8
_MAX_LINES = 8
_LONGEST_LINE = 200
_FINDING = re.compile(
    r"Invalid |Error: Race|Warning: Race|Out-of-range|Misaligned|Illegal|Stack overflow|Hardware|Trace/"
)
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) (?:error|hazard).*")
_REFUSAL = re.compile(r"^=+ Error: (?!Race|process didn|Target application returned)(.*)", re.MULTILINE)
_OWN_LINE = re.compile(r"submission\.py:(\d+)")
_PLACE = re.compile(r"(?P<function>.*) in (?:.*/)?(?P<file>[^/]+):(?P<line>\d+)")


@dataclass
class SanitizerError:
    lines: list[str]
    quotes: dict[int, str] = field(default_factory=dict)  # the submission's lines that it names


def command(check: str) -> list[str]:
    memory = ("--padding", "4096", "--report-api-errors", "no") if check == "memcheck" else ()
    return [
        *(find_tool("compute-sanitizer"), "--tool", check, "--launch-timeout", "0", *memory),
        *("--show-backtrace", "device", "--print-limit", str(_MAX_PRINTED), "--log-file", LOG_FILE),
    ]


def describe_findings(check: str, log: str, source: str, extensions: Sequence[Extension]) -> str | None:
    findings = _findings(_blocks(log), re.split(r"\r\n|\r|\n", source), extensions)
    summary = _SUMMARY.search(log)
    return (
        fill("sanitizer", check=check, findings=findings, summary=summary and summary[0])
        if findings
        else None
    )


def require_support(log: str) -> None:
    """On a device that the sanitizer refuses every call fails, through no fault of the submission."""
    if refusal := _REFUSAL.search(log):
        raise Unavailable(f"compute-sanitizer said: {refusal[1][:300].rstrip('.')}")


def describe_clean(check: str, log: str) -> str:
    """Needs the sanitizer's own summary of no errors, so that an unreadable log never passes as clean."""
    summary = _SUMMARY.search(log)
    if summary is None or int(summary[1]):
        raise Unavailable(f"compute-sanitizer did not finish its check; it said: {log.strip()[:1000]}")
    return fill("sanitizer", check=check, findings=[])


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


def _findings(
    blocks: list[list[str]], source: list[str], extensions: Sequence[Extension]
) -> list[SanitizerError]:
    """One for each kind of fault and place: thousands of threads usually make the same mistake."""
    found: dict[tuple[str, ...], SanitizerError] = {}
    for block in blocks:
        if not _FINDING.match(block[0]) and not any(line.startswith("by thread") for line in block):
            continue
        lines = [_at_own_line(line, extensions) for line in block if not line.startswith("Saved host")][
            :_MAX_LINES
        ]
        numbers = [int(number) for line in lines for number in _OWN_LINE.findall(line)]
        quotes = {number: source[number - 1].strip()[:200] for number in numbers if 0 < number <= len(source)}
        found.setdefault(
            (lines[0], *(line for line in lines if line.startswith("at "))), SanitizerError(lines, quotes)
        )
    return list(found.values())[:_MAX_FINDINGS]


def _at_own_line(text: str, extensions: Sequence[Extension]) -> str:
    text = re.sub(r"\+0x[0-9a-f]+", "", text)
    if not (place := _PLACE.match(text)):
        return text[:_LONGEST_LINE]
    file, line = place["file"], int(place["line"])
    owners = [extension for extension in extensions if file in extension.lines]
    if len(owners) > 1:  # every extension calls its source cuda.cu, so go by the kernel's mangled name
        names = [f"{len(name)}{name}".encode() for name in re.findall(r"(\w+)[(<]", place["function"])[:1]]
        owners = [owner for owner in owners if any(name in (owner.library or b"") for name in names)]
    own = {next(iter(owner.lines[file][line - 1 : line]), 0) for owner in owners}
    if len(own) == 1 and 0 not in own:
        file, line = "submission.py", own.pop()
    return f"{place['function'][:_LONGEST_LINE]} in {file}:{line}{text[place.end() :]}"
