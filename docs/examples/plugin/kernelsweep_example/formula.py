"""A problem format: an elementwise formula in a small TOML file."""

import tomllib
from pathlib import Path

from kernelsweep.plugins import Problem, ProblemFormat

_REFERENCE = """\
import torch


class Model(torch.nn.Module):
    def forward(self, {names}):
        return {formula}


def get_inputs():
    return [torch.randn({shape}) for _ in range({count})]
"""


class Formula(ProblemFormat):
    def find(self, path: Path, problem_set: str) -> list[Path]:
        return (
            sorted(path.rglob("*.formula")) if path.is_dir() else [path] if path.suffix == ".formula" else []
        )

    def read(self, location: Path, device_type: str, problem_set: str) -> Problem:
        try:
            fields = tomllib.loads(location.read_text(encoding="utf-8-sig"))
            names = fields["inputs"]
            source = _REFERENCE.format(names=", ".join(names), count=len(names), **fields)
        except (KeyError, tomllib.TOMLDecodeError) as error:
            raise ValueError(f"{location} needs a formula, inputs and a shape: {error}") from None
        return Problem(name=location.stem, source=source, tags=("elementwise",))
