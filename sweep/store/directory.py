"""A run directory. It holds all that a resume needs, and no path in it points outside."""

import contextlib
import functools
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel

from kernelsweep.agents.events import Event, Moved
from kernelsweep.agents.history import History
from kernelsweep.agents.outcome import UNFINISHED, fold, outcome_of
from kernelsweep.evaluator.records.atomic_files import write_atomically
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.plan import Episode, Plan
from kernelsweep.sweep.store.journals import UNREADABLE, Journals
from kernelsweep.sweep.store.lock import LOCK_FILE, Busy, ReadOnly, holder, locked
from kernelsweep.sweep.store.manifest import (
    MANIFEST_FILE,
    MissingPlugin,
    append_to_plan,
    read_plan,
    write_plan,
)

if TYPE_CHECKING:
    from kernelsweep.sweep.store.tables import Tables

_Record = TypeVar("_Record", bound=BaseModel)

_FILLING = ".filling"  # marks journals as copies in the making, and not those of a run that lost its manifest


class RunDirectory:
    """Anyone may read one. To write, get it from `create_run` or `open_run`, which hold its lock."""

    def __init__(self, path: str | Path, plan: Plan | None = None) -> None:
        self.path = Path(path).expanduser()
        self.plan = plan or read_plan(self.path)
        self.journals = Journals(self.path / "journals", self.plan.redos)
        self._facts: dict[str, BaseModel] = {}

    def replan(self, plan: Plan) -> None:
        write_plan(self.path, plan)
        redone = [
            e for e in plan.episodes if plan.redos.get(e.episode_id) != self.plan.redos.get(e.episode_id)
        ]
        self.plan, self.journals = plan, Journals(self.journals.folder, plan.redos)
        for episode in redone:
            if (
                audit := self.audit(episode)
            ) and not audit.usable:  # audit again: a missing package may be installed
                (self.path / "preflight" / f"{self.audit_name(episode)}.json").unlink()
                del self._facts[self.audit_name(episode)]

    def add_episodes(self, episodes: Sequence[Episode]) -> None:
        append_to_plan(self.path, self.plan, episodes)
        self.plan.episodes += episodes

    def lost_journals(self, episodes: Iterable[Episode]) -> set[str]:
        """Those whose rows have a result that their journals lack, as after a copy that was interrupted."""
        if not (asked := {episode.episode_id for episode in episodes}):
            return asked
        import pyarrow as pa  # slow to import
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        from kernelsweep.analysis.tables.parts import list_parts

        finished = set()
        for part in list_parts(self.path / "episodes.parquet").values():
            with contextlib.suppress(OSError, pa.ArrowException):  # a damaged part holds no result
                rows = pq.ParquetFile(part).read(["episode_id", "status", "redos"], use_threads=False)
                unfinished = pc.is_in(rows["status"], pa.array(UNFINISHED))
                for row in rows.filter(pc.invert(unfinished)).to_pylist():
                    if (row.get("redos") or 0) == self.plan.redos.get(row["episode_id"], 0):
                        finished.add(row["episode_id"])
        outcomes = ((key, fold(self.journals.read(key))) for key in finished & asked)
        # A journal that cannot be opened is not played, and may yet be whole.
        return {key for key, each in outcomes if not each.finished and each.error_cause != UNREADABLE}

    def require_journals(self, episodes: Iterable[Episode]) -> None:
        if lost := self.lost_journals(episodes):
            raise UsageError(
                f"{len(lost)} episodes of {self.path} have a result in its tables and no journal, or one "
                f"that is cut short, such as {min(lost)}; restore journals/, or play each again with "
                f"`kernelsweep resume --redo --where episode_id={min(lost)}`"
            )

    def device(self, key: str) -> DeviceInfo | None:
        """`key` is the settings' `device_key`."""
        return self._recall(f"device-{key}", DeviceInfo)

    def save_device(self, key: str, device: DeviceInfo) -> bool:
        """Call it while no episode is played. Returns whether the rows of unfinished episodes change."""
        old, variants = self.device(key), self.plan.config.variants
        changes = old is None or old.columns != device.columns
        if old and changes:
            self.keep_device(old, (e for e in self.plan.episodes if variants[e.variant].device_key == key))
        self._remember(f"device-{key}", device)
        return changes

    def keep_device(self, device: DeviceInfo, episodes: Iterable[Episode]) -> None:
        """A result such as a compile error names none, and would follow the run to its next device."""
        for key in self.journals.sizes({episode.episode_id for episode in episodes}):
            outcome = outcome_of(history := History(self.journals.read(key)))
            if outcome.finished and not (history.device or (outcome.verdict and outcome.verdict.device)):
                self.journals.append(key, Moved(device=device))

    def audit(self, episode: Episode) -> Audit | None:
        return self._recall(self.audit_name(episode), Audit)

    def save_audit(self, episode: Episode, audit: Audit) -> None:
        self._remember(self.audit_name(episode), audit)

    def audit_name(self, episode: Episode) -> str:
        """Episodes with one problem and one way of judging share an audit."""
        return _audit_name(episode.problem, self.plan.audit_key(episode.variant))

    def tables(self, folder: Path | None = None) -> "Tables":
        """In the run directory, or in another folder."""
        from kernelsweep.sweep.store.tables import Tables  # pyarrow is slow to import

        return Tables(self, folder or self.path)

    def _recall(self, name: str, kind: type[_Record]) -> _Record | None:
        known = self._facts.get(name)
        if isinstance(known, kind):
            return known
        try:
            found = kind.model_validate_json((self.path / "preflight" / f"{name}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None  # the next preflight finds it out again
        self._facts[name] = found
        return found

    def _remember(self, name: str, record: BaseModel) -> None:
        (self.path / "preflight").mkdir(exist_ok=True)
        write_atomically(self.path / "preflight" / f"{name}.json", record.model_dump_json(indent=1).encode())
        self._facts[name] = record


@contextmanager
def create_run(
    path: str | Path, plan: Plan, journals: Mapping[Episode, Sequence[Event]] = {}
) -> Iterator[RunDirectory]:
    """It is a run only once its manifest is written, which comes after any `journals` and their tables."""
    folder = Path(path).expanduser()
    refuse_existing(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOCK_FILE).touch()
    except OSError as error:
        raise UsageError(f"cannot create the run directory {folder}: {error.strerror}") from None
    with locked(folder):
        refuse_existing(folder)  # another process may have been quicker
        for left in _left_by_filling(folder):
            shutil.rmtree(left)
        run = RunDirectory(folder, plan)
        if journals:
            write_atomically(folder / _FILLING, b"")
            for episode, events in journals.items():
                for event in events:
                    run.journals.append(episode.episode_id, event)
            run.tables().repair()
        write_plan(folder, plan)
        (folder / _FILLING).unlink(missing_ok=True)
        yield run


@contextmanager
def open_run(path: str | Path) -> Iterator[RunDirectory]:
    """Raises Busy, a UsageError, while another process writes it."""
    folder = Path(path).expanduser()
    if not (folder / MANIFEST_FILE).is_file():
        raise UsageError(f"{folder} is not a run directory: it has no {MANIFEST_FILE}")
    with locked(folder):
        yield RunDirectory(folder)


def refuse_existing(folder: Path) -> None:
    if (folder / MANIFEST_FILE).exists():
        raise UsageError(
            f"{folder} already holds a run; go on with `kernelsweep resume`, or choose another run directory"
        )
    # A start that died before writing its manifest leaves only these, so the folder may be used again.
    drafts = [each.name for pattern in (".*.draft", f".{MANIFEST_FILE}.new") for each in folder.glob(pattern)]
    drafts += [_FILLING, *(each.name for each in _left_by_filling(folder))]
    ours = {LOCK_FILE, "problems", *drafts} if (folder / LOCK_FILE).exists() else set()
    if folder.exists() and not (folder.is_dir() and {each.name for each in folder.iterdir()} <= ours):
        raise UsageError(f"{folder} exists and is not an empty folder; choose another run directory")


def _left_by_filling(folder: Path) -> list[Path]:
    patterns = ("journals", "*.parquet", ".tables.*") if (folder / _FILLING).exists() else ()
    return [each for pattern in patterns for each in folder.glob(pattern) if each.is_dir()]


def repair_tables(path: str | Path) -> bool:
    """Brings a run's tables up to its journals. False if it is no run, is running, or is read-only."""
    folder = Path(path).expanduser()
    if not (folder / MANIFEST_FILE).is_file() or holder(folder):
        return False
    try:
        with open_run(folder) as run:
            run.tables().repair()
    except (Busy, ReadOnly, MissingPlugin, OSError):
        return False
    return True


@functools.lru_cache(maxsize=4096)
def _audit_name(problem: Problem, key: str) -> str:
    source = problem.source + problem.definition
    return "audit-" + hashlib.sha256(f"[{json.dumps(source)}, {key}]".encode()).hexdigest()[:16]
