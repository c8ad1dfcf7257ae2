"""How a sweep ended."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    """It stands for its directory wherever a path is taken, as by `analyze` and `resume`."""

    path: Path
    stop_reason: str | None = None  # why episodes are left to play

    @property
    def finished(self) -> bool:
        return self.stop_reason is None

    def __fspath__(self) -> str:
        return str(self.path)
