"""The report's folder. Files are replaced in one step, since a browser may be reading them."""

import json
from pathlib import Path

from kernelsweep.analysis.errors import AnalysisError
from kernelsweep.evaluator.records.atomic_files import write_atomically

_MANIFEST = ".kernelsweep-report.json"
_OURS = (
    "index.html",
    "episodes.html",
    "flagged.html",
    "workloads.html",
    "assets",
    "code",
    "episodes",
    "figures",
    "transcripts",
)


class Folder:
    """Remembers what each file was made from, so that a refresh rewrites only what changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_dir():
            raise AnalysisError(f"{path} is a file; the report needs a folder")
        if not (path / _MANIFEST).exists() and (taken := [name for name in _OURS if (path / name).exists()]):
            raise AnalysisError(f"{path} holds {taken[0]} and is not a report; choose another folder")
        self._old = self._read_manifest()
        self._new: dict[str, str] = {}
        self._made: set[Path] = set()
        self._replace(_MANIFEST, json.dumps(self._old).encode())

    def is_current(self, name: str, fingerprint: str) -> bool:
        """A file that is up to date is also marked, so that `finish` does not remove it."""
        if name in self._new or (self._old.get(name) == fingerprint and (self.path / name).exists()):
            self._new[name] = fingerprint
            return True
        return False

    def write(self, name: str, content: str | bytes, fingerprint: str = "") -> None:
        self._replace(
            name, content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )
        self._new[name] = fingerprint

    def finish(self) -> None:
        """Removes what an earlier report wrote and this one did not, and nothing else."""
        for name in self._old.keys() - self._new.keys():
            parts = Path(name).parts
            if parts and parts[0] in _OURS and ".." not in parts:
                (self.path / name).unlink(missing_ok=True)
        self._replace(_MANIFEST, json.dumps(self._new).encode())

    def _read_manifest(self) -> dict[str, str]:
        try:
            return dict(json.loads((self.path / _MANIFEST).read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}

    def _replace(self, name: str, content: bytes) -> None:
        target = self.path / name
        if target.parent not in self._made:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._made.add(target.parent)
        write_atomically(target, content, sync=False)
