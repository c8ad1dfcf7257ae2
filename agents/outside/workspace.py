"""An agent's folders, and the part of them that is saved in the journal."""

import base64
import contextlib
import os
import shlex
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelsweep.agents.events import SavedFile
from kernelsweep.agents.outside import tool_command
from kernelsweep.evaluator.isolation.environment import clean_environment

MOST_FILE_BYTES, MOST_FILES, MOST_SAVED_BYTES = 1 << 20, 1000, 32 << 20
_MOST_DEPTH = 8
_REBUILT = {".git", ".cache", ".venv", "__pycache__", "node_modules"}

Changes = dict[str, SavedFile | None]


class Workspace:
    """The agent writes `work` and `home`, and reads `given`. It can replace none of the three."""

    def __init__(self, root: Path, task: str, saved: Mapping[str, SavedFile], saved_bytes: int) -> None:
        self.work, self.home, self.given = root / "work", root / "home", root / "given"
        for folder in (self.work, self.home, self.given):
            folder.mkdir()
        self.task_file = self.given / "TASK.md"
        self.task_file.write_text(task, encoding="utf-8")
        self._write_tool_command()
        for name, file in saved.items():
            self._restore(name, file)
        (self.work / self.task_file.name).unlink(missing_ok=True)
        (self.work / self.task_file.name).symlink_to(self.task_file)
        self._room = MOST_SAVED_BYTES - saved_bytes
        self._seen = {name: _version(status) for name, status, _ in self._files()}

    def changes(self) -> Changes:
        """Since the last call. None stands for a file that is gone."""
        changes: Changes = {}
        seen = {}
        for name, status, folder in self._files():
            seen[name] = _version(status)
            if seen[name] != self._seen.get(name) and status.st_size + len(name) <= self._room:
                with contextlib.suppress(OSError):
                    data = _read(os.path.basename(name), folder)
                    self._room -= len(data) + len(name)
                    executable = bool(status.st_mode & stat.S_IXUSR)
                    changes[name] = SavedFile(base64=base64.b64encode(data).decode(), executable=executable)
        changes |= dict.fromkeys(self._seen.keys() - seen.keys())
        self._seen = seen
        return changes if self._room > 0 else {}

    def _files(self) -> Iterator[tuple[str, os.stat_result, int]]:
        """Walks by descriptors and follows no link, since the agent can change the tree meanwhile."""
        count = 0
        for path, folders, names, folder in os.fwalk(self.work):
            inside = Path(path).relative_to(self.work)
            folders[:] = sorted(set(folders) - _REBUILT) if len(inside.parts) < _MOST_DEPTH else []
            count += 1
            for name in sorted(names):
                if (count := count + 1) > MOST_FILES:
                    return
                with contextlib.suppress(OSError):
                    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                    if stat.S_ISREG(status.st_mode) and status.st_size <= MOST_FILE_BYTES:
                        yield str(inside / name), status, folder

    def _restore(self, name: str, file: SavedFile) -> None:
        path = (self.work / name).resolve()
        if not path.is_relative_to(self.work.resolve()):  # a run directory may come from anyone
            return
        with contextlib.suppress(OSError, ValueError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(file.base64))
            path.chmod(0o755 if file.executable else 0o644)

    def _write_tool_command(self) -> None:
        """It names its Python and its path, since agents give their tools an environment of their own."""
        path = shlex.quote(clean_environment()["PYTHONPATH"])
        python = shlex.join([sys.executable, "-P", "-m", tool_command.__name__])
        script = self.given / tool_command.NAME
        script.write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {python} "$@"\n')
        script.chmod(0o755)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_ctime_ns, status.st_size


def _read(name: str, folder: int) -> bytes:
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        return os.read(descriptor, MOST_FILE_BYTES)
    finally:
        os.close(descriptor)
