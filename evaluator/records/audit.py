"""Whether a problem can be used, and what its inputs look like."""

from kernelsweep.evaluator.records.base import Record


class Finding(Record):
    name: str
    fatal: bool
    evidence: str


class Audit(Record):
    findings: list[Finding] = []
    # One line for each argument or output, such as "x: float32 [64, 128]".
    inputs: list[str] = []
    outputs: list[str] = []
    shapes_vary: bool = False

    @property
    def usable(self) -> bool:
        return not any(finding.fatal for finding in self.findings)
