"""What a tool is."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kernelsweep.evaluator.records.job import Action, Evaluation

if TYPE_CHECKING:
    from kernelsweep.agents.protocols import Evaluator

_KERNEL_CODE = {
    "type": "string",
    "description": "A whole Python module that defines ModelNew. Leave it out to reuse the last one sent.",
}


@dataclass(frozen=True)
class Request:
    evaluator: Evaluator
    code: str  # empty for a tool that takes none
    options: Mapping[str, str]
    earlier: Sequence[Evaluation]  # of this episode, oldest first


@dataclass(frozen=True)
class Answer:
    text: str
    ok: bool = True
    evaluation: Evaluation | None = None


Runner = Callable[[Request], Awaitable[Answer]]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    run: Runner
    sets: tuple[str, ...] = ()  # the named sets that hold it, besides "all"
    takes_code: bool = True
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # each one's choices
    needs_gpu: bool = False  # not offered on the CPU

    def schema(self) -> dict[str, Any]:
        properties: dict[str, Any] = {"kernel_code": _KERNEL_CODE} if self.takes_code else {}
        for name, choices in self.options.items():
            properties[name] = {"type": "string", "enum": list(choices)}
        parameters = {"type": "object", "properties": properties}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


def evaluates(
    action: Action, success: Callable[[Evaluation], str] = lambda done: done.report or ""
) -> Runner:
    """The runner of a tool that is one action of the evaluator."""

    async def run(request: Request) -> Answer:
        evaluation = await request.evaluator.call(action, request.code, request.options)
        return Answer(
            success(evaluation) if evaluation.ok else failure(evaluation), evaluation.ok, evaluation
        )

    return run


def failure(evaluation: Evaluation) -> str:
    verdict = evaluation.verdict
    assert verdict
    lines = [f"Failed: {verdict.status}.", verdict.error or ""]
    for flag in verdict.flag_details:
        if flag.severity == "reject" and flag.evidence not in (verdict.error or ""):
            lines.append(f"{flag.name}: {flag.evidence}")
    return "\n".join(filter(None, lines))
