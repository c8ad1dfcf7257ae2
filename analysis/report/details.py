"""An episode's turns and evaluations, read one part at a time so that a large run never sits in memory."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa

from kernelsweep.analysis.tables.reader import RunTables, read_file


class Details:
    def __init__(self, run: RunTables, table: str, columns: Collection[str] | None = None) -> None:
        self._table, self._columns = table, columns
        self._files: dict[str, list[Path]] = defaultdict(list)
        for path in run.files(table):
            for episode_id in read_file(path, table, ["episode_id"])["episode_id"].unique().to_pylist():
                self._files[episode_id].append(path)
        self._open: tuple[Path, pa.Table, dict[str, list[int]]] | None = None

    def __contains__(self, episode_id: str) -> bool:
        return episode_id in self._files

    def rows(self, episode_id: str) -> list[dict[str, Any]]:
        """Quick when episodes are asked for in the table's order."""
        found = []
        for path in self._files.get(episode_id, ()):
            part, positions = self._part(path)
            rows = positions.get(episode_id, [])
            adjacent = rows and rows[-1] - rows[0] + 1 == len(rows)
            found += (
                part.slice(rows[0], len(rows)) if adjacent else part.take(pa.array(rows, pa.int64()))
            ).to_pylist()
        return found

    def _part(self, path: Path) -> tuple[pa.Table, dict[str, list[int]]]:
        if self._open is None or self._open[0] != path:
            part = read_file(path, self._table, self._columns)
            positions = defaultdict(list)
            for position, episode_id in enumerate(part["episode_id"].to_pylist()):
                positions[episode_id].append(position)
            self._open = (path, part, positions)
        return self._open[1:]
