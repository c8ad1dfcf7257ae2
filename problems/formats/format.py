"""What a problem format is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from kernelsweep.conf.registry import Registry
from kernelsweep.problems.record import Problem


class ProblemFormat(ABC):
    """Finds its own files, and freezes each problem into a record that needs them no more."""

    @abstractmethod
    def find(self, path: Path, problem_set: str) -> Iterable[Path]:
        """The file or folder of each problem of this format at or under `path`. Any path is asked about."""

    @abstractmethod
    def read(self, location: Path, device_type: str, problem_set: str) -> Problem:
        """Runs none of it. Raises ValueError, naming the file, for one that is malformed."""


FORMATS = Registry("formats", ProblemFormat)
