"""What a part of `episodes` was made from.

It lies in that part's metadata. The part is written after those of the other tables, and vouches for them.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kernelsweep.analysis.tables import parts
from kernelsweep.analysis.tables.schema import EPISODES

_KEY = b"kernelsweep.ledger"
# A run directory's stamp is its journal's size, plus this for each redo, since each starts another journal.
REDO_STAMP = 1 << 48


@dataclass
class Ledger:
    planned: int = 0  # episodes in the whole table
    stamps: list[str] = field(default_factory=list)  # of each row's journal, columns and review
    checksums: dict[str, int] = field(default_factory=dict)  # of each detail part, by "table/number"

    def attach(self, table: pa.Table) -> pa.Table:
        return table.replace_schema_metadata({**EPISODES.metadata, _KEY: json.dumps(vars(self))})

    def check_details(self, run_dir: Path) -> tuple[set[Path], set[int]]:
        """The detail parts that are as they were written, and the numbers of those that are not."""
        sound, damaged = set(), set()
        for key, expected in self.checksums.items():
            name, number = key.split("/")
            path = parts.part_path(run_dir / f"{name}.parquet", int(number))
            if parts.checksum(path) == expected:
                sound.add(path)
            else:
                damaged.add(int(number))
        return sound, damaged


def ledger_of(schema: pa.Schema) -> Ledger | None:
    try:
        return Ledger(**json.loads((schema.metadata or {})[_KEY]))
    except (KeyError, TypeError, ValueError):
        return None


def read_with_ledger(path: Path) -> tuple[pa.Table, Ledger] | None:
    """None unless the part is sound."""
    table = parts.read_part(path, EPISODES)
    if table is None or (ledger := ledger_of(table.schema)) is None:
        return None
    return (table, ledger) if len(ledger.stamps) == len(table) else None


def journal_stamps(run_dir: Path) -> Iterator[tuple[str, int]]:
    """Each episode, and its journal's stamp when its row was written. Skips damaged parts."""
    for path in parts.list_parts(run_dir / "episodes.parquet").values():
        try:
            with pq.ParquetFile(path) as file:
                table = file.read(["episode_id"], use_threads=False)
            stamps = (ledger_of(table.schema) or Ledger()).stamps
            rows = list(zip(table["episode_id"].to_pylist(), stamps, strict=True))
        except (OSError, KeyError, ValueError, pa.ArrowException):
            continue
        yield from ((each, int(stamp.split()[0])) for each, stamp in rows)
