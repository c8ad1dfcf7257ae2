"""Keeps a run's tables in step with its journals.

Each table is a folder of parts. An episode's rows live in one part of each table for good, and a part is
replaced in one step. So a reader sees every episode exactly once, and a change costs one part, whatever the
size of the sweep. A row outlives its journal: where that is lost or cut short, the row stays as it was.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from kernelsweep.agents.events import Event, Failed
from kernelsweep.agents.outcome import UNFINISHED
from kernelsweep.analysis.reviews import Review, read_reviews
from kernelsweep.analysis.tables import parts
from kernelsweep.analysis.tables.ledger import Ledger, read_with_ledger
from kernelsweep.analysis.tables.planned import PlannedEpisode
from kernelsweep.analysis.tables.rows import Row, episode_rows
from kernelsweep.analysis.tables.schema import DETAIL_TABLES, SCHEMAS

# Few parts make `episodes` quick to read. Transcripts are large, so their parts hold fewer episodes.
EPISODES_IN_PART = 1024
EPISODES_IN_DETAIL_PART = 64
# In every stamp, so that rows written with other columns count as out of date.
_LAYOUT = zlib.crc32(
    repr([list(zip(s.names, map(str, s.types), strict=True)) for s in SCHEMAS.values()]).encode()
)
_OUTLIVED = "the journal is missing or cut short, so its row was kept as it was"


class EpisodeSource(Protocol):
    def planned(self, episode_id: str) -> PlannedEpisode: ...

    def events(self, episode_id: str) -> Sequence[Event]: ...

    def stamp(self, episode_id: str) -> int:
        """Changes whenever the episode's journal does."""


class _Before:
    """A part's rows as they were before a refresh."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        rows = enumerate(table.select(["episode_id", "redos", "status", "regrades", "turns"]).to_pylist())
        self._progress = {row["episode_id"]: (index, _progress(row)) for index, row in rows}

    def further_than(self, new: Row) -> Row | None:
        """The episode's old row, if it holds more than the new one does."""
        if (found := self._progress.get(new["episode_id"])) and found[1] > _progress(new):
            return self._table.slice(found[0], 1).to_pylist()[0]
        return None


def _progress(row: Row) -> tuple[int, bool, int, bool]:
    """How far an episode has come. It can fall only if part of the journal is lost."""
    return row["redos"] or 0, row["status"] not in UNFINISHED, row["regrades"], bool(row["turns"])


class TableWriter:
    """For one thread of the one process that holds the run directory."""

    def __init__(self, run_dir: Path, source: EpisodeSource) -> None:
        self._source = source
        self._folders = {name: Path(run_dir) / f"{name}.parquet" for name in SCHEMAS}
        self._run_dir = Path(run_dir)
        self._slots: dict[str, int] = {}
        self._reviews: dict[str, Review] = {}

    def repair(self, episode_ids: Sequence[str]) -> int:
        """Makes the tables match this plan and its journals. Returns how many episodes it had to write."""
        self._reviews = read_reviews(self._run_dir)
        self._clear_strays()
        stale = self._adopt_parts(set(episode_ids))
        stale += self._assign_slots(episode_ids)
        final = self._folders["episodes"]
        if final.exists():
            self.refresh(stale)
            return len(stale)
        # A new table is written under a hidden name, so that no reader sees only some of its parts.
        draft = self._folders["episodes"] = final.with_name(".episodes.new")
        try:
            parts.remove(draft)
            draft.mkdir()
            self._write_episodes(0, SCHEMAS["episodes"].empty_table(), Ledger())
            self.refresh(stale)
            draft.rename(final)
        finally:
            self._folders["episodes"] = final
        return len(stale)

    def refresh(self, episode_ids: Iterable[str]) -> None:
        """Derives these episodes' rows again."""
        for number, ids in self._by_part(set(episode_ids), EPISODES_IN_PART).items():
            self._refresh_part(number, ids)
        # Arrow would keep the freed memory, once for each thread of a pool that has ever written.
        pa.default_memory_pool().release_unused()

    def _stamp(self, episode_id: str) -> str:
        review = self._reviews.get(episode_id)
        return f"{self._source.stamp(episode_id)} {_LAYOUT:x}{f' {review.at}' if review else ''}"

    def _clear_strays(self) -> None:
        for name, folder in self._folders.items():
            if not parts.list_parts(folder):
                parts.remove(folder)
            for path in parts.strays(folder):
                # pandas skips a name that starts with an underscore, and DuckDB's *.parquet another ending.
                path.replace(path.with_name(f"_{path.name}.stray"))
            if name in DETAIL_TABLES:
                folder.mkdir(parents=True, exist_ok=True)

    def _adopt_parts(self, planned: set[str]) -> list[str]:
        """Keeps the sound parts, removes the rest, and returns the kept episodes that are out of date."""
        self._slots = {}
        stale: list[str] = []
        vouched: set[Path] = set()
        for number, path in parts.list_parts(self._folders["episodes"]).items():
            table, ledger = read_with_ledger(path) or (None, Ledger())
            ids = [] if table is None else table["episode_id"].to_pylist()
            if not ids or not all(each in planned and each not in self._slots for each in ids):
                parts.remove(path)
                continue
            sound, damaged = ledger.check_details(self._run_dir)
            vouched |= sound
            for slot, (each, stamp) in enumerate(
                zip(ids, ledger.stamps, strict=True), number * EPISODES_IN_PART
            ):
                self._slots[each] = slot
                if slot // EPISODES_IN_DETAIL_PART in damaged or stamp != self._stamp(each):
                    stale.append(each)
        for name in DETAIL_TABLES:
            for path in set(parts.list_parts(self._folders[name]).values()) - vouched:
                parts.remove(path)
            if not parts.list_parts(self._folders[name]):
                # A folder with no file in it would have no columns.
                parts.write_part(parts.part_path(self._folders[name], 0), SCHEMAS[name].empty_table())
        if not self._slots:
            parts.remove(self._folders["episodes"])
        return stale

    def _assign_slots(self, episode_ids: Sequence[str]) -> list[str]:
        new = [each for each in dict.fromkeys(episode_ids) if each not in self._slots]
        taken = set(self._slots.values())
        free = (slot for slot in range(len(taken) + len(new)) if slot not in taken)
        self._slots.update(zip(new, free, strict=False))
        return new

    def _by_part(self, episode_ids: Iterable[str], size: int) -> dict[int, list[str]]:
        grouped = defaultdict(list)
        for each in sorted(episode_ids, key=self._slots.__getitem__):
            grouped[self._slots[each] // size].append(each)
        return grouped

    def _members(self, number: int, size: int) -> list[str]:
        return self._by_part(self._slots, size)[number]

    def _refresh_part(self, number: int, ids: list[str]) -> None:
        found = read_with_ledger(parts.part_path(self._folders["episodes"], number))
        old, ledger = found or (SCHEMAS["episodes"].empty_table(), Ledger())
        if found is None and len(ids) < EPISODES_IN_PART:
            ids = self._members(number, EPISODES_IN_PART)
        stamps = dict(zip(old["episode_id"].to_pylist(), ledger.stamps, strict=True))
        before = _Before(old)
        rows: list[Row] = []
        for detail_number, members in self._by_part(ids, EPISODES_IN_DETAIL_PART).items():
            rows += self._refresh_details(detail_number, members, ledger, stamps, before)
        table = self._merge(old, rows, [row["episode_id"] for row in rows])
        ledger.stamps = [stamps[each] for each in table["episode_id"].to_pylist()]
        self._write_episodes(number, table, ledger)

    def _refresh_details(
        self, number: int, ids: list[str], ledger: Ledger, stamps: dict[str, str], before: _Before
    ) -> list[Row]:
        """Writes these episodes' rows of the other tables, and returns their rows of `episodes`."""
        old = {name: self._read_detail(name, number, ledger) for name in DETAIL_TABLES}
        if any(table is None for table in old.values()) and len(ids) < EPISODES_IN_DETAIL_PART:
            ids = self._members(number, EPISODES_IN_DETAIL_PART)
        rows: dict[str, list[Row]] = {name: [] for name in SCHEMAS}
        replaced = []
        for each in ids:
            # The stamp is taken first: if the journal grows meanwhile, the row counts as out of date.
            stamps[each] = self._stamp(each)
            derived = self._derive(each)
            if kept := before.further_than(derived["episodes"][0]):
                rows["episodes"].append(kept | self._review_of(kept) | {"journal_damage": _OUTLIVED})
                continue
            replaced.append(each)
            for name, new in derived.items():
                rows[name] += new
        for name, table in old.items():
            key = f"{name}/{number}"
            if rows[name] or key in ledger.checksums:
                merged = self._merge(
                    SCHEMAS[name].empty_table() if table is None else table, rows[name], replaced
                )
                self._folders[name].mkdir(exist_ok=True)
                ledger.checksums[key] = parts.write_part(parts.part_path(self._folders[name], number), merged)
        return rows["episodes"]

    def _derive(self, episode_id: str) -> dict[str, list[Row]]:
        planned = self._source.planned(episode_id)
        try:
            rows = episode_rows(planned, self._source.events(episode_id), self._reviews.get(episode_id))
        except Exception as error:  # whatever one journal holds, the other episodes keep their rows
            damage = f"the journal cannot be read: {type(error).__name__}: {error}"
            rows = episode_rows(planned, [Failed(cause="journal", error=damage, at=0)])
        (episode,) = rows["episodes"]
        if (episode["status"], episode["cause"]) == ("error", "journal"):
            episode.update(journal_damage=episode["error"], started_at=None)
        return rows

    def _review_of(self, row: Row) -> Row:
        review = self._reviews.get(row["episode_id"])
        if review and review.applies(row["status"], row["flags"], row["redos"] or 0):
            return {"review": review.decision, "review_reason": review.reason}
        return {}

    def _read_detail(self, name: str, number: int, ledger: Ledger) -> pa.Table | None:
        if f"{name}/{number}" not in ledger.checksums:
            return SCHEMAS[name].empty_table()
        return parts.read_part(parts.part_path(self._folders[name], number), SCHEMAS[name])

    def _merge(self, old: pa.Table, rows: list[Row], replaced: list[str]) -> pa.Table:
        kept = old.filter(pc.invert(pc.is_in(old["episode_id"], pa.array(replaced, pa.string()))))
        table = pa.concat_tables([kept, parts.to_table(rows, old.schema)])
        slots = pa.array([self._slots[each] for each in table["episode_id"].to_pylist()], pa.int64())
        return table.take(pc.sort_indices(slots))

    def _write_episodes(self, number: int, table: pa.Table, ledger: Ledger) -> None:
        ledger.planned = len(self._slots)
        self._folders["episodes"].mkdir(exist_ok=True)
        path = parts.part_path(self._folders["episodes"], number)
        parts.write_part(path, ledger.attach(table))


def tables_readable(run_dir: Path) -> bool:
    """Whether every part that was written is there and sound. It writes nothing, and reads no journal."""
    rows = planned = 0
    for path in parts.list_parts(run_dir / "episodes.parquet").values():
        found = read_with_ledger(path)
        if found is None or found[1].check_details(run_dir)[1]:
            return False
        rows, planned = rows + len(found[0]), max(planned, found[1].planned)
    return 0 < planned <= rows
