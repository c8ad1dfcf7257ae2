"""Several runs as one, which can be resumed. The runs themselves are only read."""

import dataclasses
import itertools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelsweep.agents.events import REPLAY_MARK, Imported, planned_id
from kernelsweep.agents.history import History
from kernelsweep.agents.outcome import outcome_of
from kernelsweep.analysis.reviews import Review, read_reviews, store_review
from kernelsweep.analysis.tables.planned import text_digest
from kernelsweep.evaluator.records.atomic_files import sync_folder, write_atomically
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.config.schema import Budget, Config
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.extend import differences
from kernelsweep.sweep.plan import Episode, Plan, problem_kind
from kernelsweep.sweep.store.directory import RunDirectory, create_run, refuse_existing
from kernelsweep.sweep.store.journals import UNREADABLE, Journals
from kernelsweep.sweep.store.lock import holder
from kernelsweep.sweep.store.state import read_state, write_state


@dataclass(frozen=True)
class _Play:
    """An episode as one run holds it."""

    run: RunDirectory
    episode: Episode
    start: object  # the same for its copies. None if it has not begun
    progress: tuple[int, bool, int, int]
    kernel: str | None  # its hash
    review: Review | None

    @property
    def redos(self) -> int:
        return self.progress[0]


def merge_runs(paths: Sequence[Path], target: Path) -> str:
    """Returns a summary. Everything is read and checked before anything is written."""
    target = target.expanduser()
    refuse_existing(target)
    runs = [RunDirectory(path) for path in paths]
    for run in runs:
        if holder(run.path):
            raise UsageError(f"{run.path} is being written; merge it when that has ended")
        run.require_journals(run.plan.episodes)
    if conflicts := list(dict.fromkeys(_conflicts(runs))):
        raise UsageError(
            "these runs cannot be one:\n  " + "\n  ".join(conflicts) + "\n`kernelsweep regrade` can give "
            "them one device and one way of judging, and `analyze` and `report` take them as they are."
        )
    plays = [play for run in runs for play in _plays(run)]
    placed = dict(_placed(plays))
    _write(target, _plan(runs, placed), placed, runs)
    further = sum(episode.sample != play.episode.sample for episode, play in placed.items())
    notes = {"left out as copies": len(plays) - len(placed), "renumbered as further samples": further}
    return ", ".join([f"{len(placed)} episodes", *(f"{n} {what}" for what, n in notes.items() if n)]) + "."


def _conflicts(runs: Sequence[RunDirectory]) -> Iterator[str]:
    for first, second in itertools.combinations(runs, 2):
        between = f"between {first.path} and {second.path}"
        for section in ("models", "variants"):
            ours, theirs = (getattr(run.plan.config, section) for run in (first, second))
            for name in ours.keys() & theirs.keys():
                yield from (
                    f"{each}, {between}"
                    for each in differences(f"{section}.{name}", ours[name], theirs[name])
                )
        for kind in _device_keys(first):
            if (a := first.device(kind)) and (b := second.device(kind)) and a.name != b.name:
                yield f"device: {a.name} -> {b.name}, {between}"
    if (
        len({model.id.startswith("imported/") for run in runs for model in run.plan.config.models.values()})
        > 1
    ):
        yield "some were imported or served, and others were played"
    sources: dict[object, Problem] = {}
    for run in runs:
        for name, problems in run.plan.problems_by_variant().items():
            task = problem_kind(run.plan.config.variants[name])
            for problem in problems:
                if sources.setdefault((task, problem.name, problem.level), problem).digest != problem.digest:
                    yield f"problem {problem.name}: its source or its workloads differ"


def _plays(run: RunDirectory) -> Iterator[_Play]:
    reviews = read_reviews(run.path)
    for episode in run.plan.episodes:
        key, redos = episode.episode_id, run.plan.redos.get(episode.episode_id, 0)
        history = History(run.journals.read(key))
        outcome = outcome_of(history)
        if outcome.error_cause == UNREADABLE:
            raise UsageError(str(outcome.error))
        first = History(Journals(run.journals.folder).read(key)) if redos else history
        # An import starts whenever it is made, so its copies are known by their kernel.
        began: object = first.started_at or history.started_at or redos or None
        if isinstance(first.ending, Imported):
            began = ("import", first.ending.kernel_code)
        progress = (redos, outcome.finished, len(history.regrades), run.journals.size(key))
        kernel = outcome.kernel_code and text_digest(outcome.kernel_code)
        yield _Play(run, episode, began and (planned_id(key), began), progress, kernel, reviews.get(key))


def _placed(plays: Iterable[_Play]) -> Iterator[tuple[Episode, _Play]]:
    """Each episode once. Those that two runs played apart become further samples."""
    cells: dict[object, dict[object, list[_Play]]] = defaultdict(lambda: defaultdict(list))
    for play in plays:
        episode = play.episode
        cell = (episode.model, episode.variant, episode.problem.name, episode.problem.level)
        cells[cell][play.start or episode.sample].append(play)
    for copies in cells.values():
        distinct = sorted(map(_furthest, copies.values()), key=lambda play: play.start is None)
        by_sample: dict[int, _Play] = {}
        displaced = [play for play in distinct if by_sample.setdefault(play.episode.sample, play) is not play]
        free = (number for number in itertools.count() if number not in by_sample)
        by_sample |= {next(free): play for play in displaced if play.start}
        ids: set[str] = set()
        for sample, play in by_sample.items():
            key = play.episode.episode_id
            others = (f"{planned_id(key)}{REPLAY_MARK}{number}" for number in itertools.count(2))
            ids.add(key := next(each for each in itertools.chain([key], others) if each not in ids))
            yield dataclasses.replace(play.episode, episode_id=key, sample=sample), play


def _furthest(copies: list[_Play]) -> _Play:
    """With the latest review of its kernel. Copies that went on apart may have submitted others."""
    kept = max(copies, key=lambda each: each.progress)
    reviews = [each.review for each in copies if each.review and each.kernel == kept.kernel]
    return dataclasses.replace(kept, review=max(reviews, key=lambda review: review.at, default=None))


def _plan(runs: Sequence[RunDirectory], placed: dict[Episode, _Play]) -> Plan:
    """Where the runs differ in what affects no result, such as an endpoint, the first decides."""
    plans = [run.plan for run in reversed(runs)]
    return Plan(
        _config([plan.config for plan in plans], list(placed)),
        sorted(placed, key=lambda episode: episode.sample),
        runs[0].plan.config_dir,
        redos={episode.episode_id: play.redos for episode, play in placed.items() if play.redos},
        unknown_settings={place: each for plan in plans for place, each in plan.unknown_settings.items()},
    )


def _config(configs: Sequence[Config], episodes: Sequence[Episode]) -> Config:
    """The last of them decides. A model goes on with only the variants that it has played."""
    sections: dict[str, Any] = {
        name: {key: each for config in reversed(configs) for key, each in getattr(config, name).items()}
        | {key: each for config in configs for key, each in getattr(config, name).items()}
        for name in ("models", "variants", "ablations")
    }
    for name, model in sections["models"].items():
        played = [
            variant
            for variant in sections["variants"]
            if any(name in c.models and variant in c.variants and c.plays(name, variant) for c in configs)
        ]
        limited = model.variants is not None or len(played) < len(sections["variants"])
        sections["models"][name] = dataclasses.replace(model, variants=played if limited else None)
    caps = {
        name: max(filter(None, (getattr(config.budget, name) for config in configs)), default=None)
        for name in vars(Budget())
    }
    samples = max((episode.sample + 1 for episode in episodes), default=1)
    return dataclasses.replace(configs[-1], **sections, samples=samples, budget=Budget(**caps))


def _device_keys(run: RunDirectory) -> list[str]:
    return sorted({variant.device_key for variant in run.plan.config.variants.values()})


def _write(target: Path, plan: Plan, placed: dict[Episode, _Play], runs: Sequence[RunDirectory]) -> None:
    """Beside the target first: a resume of half a merge would pay for the missing episodes again."""
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.absolute().parent) as scratch:
        with create_run(Path(scratch, "run"), plan) as merged:
            merged.journals.folder.mkdir()
            for episode, play in placed.items():
                _copy(play, episode, merged)
            for key in _device_keys(merged):
                if device := next(filter(None, (run.device(key) for run in runs)), None):
                    merged.save_device(key, device)
            for episode, play in placed.items():  # the runs' drivers may differ
                key = plan.config.variants[episode.variant].device_key
                if (own := play.run.device(key)) and own != merged.device(key):
                    merged.keep_device(own, [episode])
            merged.tables().repair()
            state = read_state(merged)
            state.elapsed_s = max(read_state(run).elapsed_s for run in runs)
            state.stop_reason = None if state.finished else "merged with episodes still to play"
            write_state(merged, state)
        shutil.rmtree(target, ignore_errors=True)  # empty, or what a start that died left of its own
        os.rename(merged.path, target)
    sync_folder(target.absolute().parent)


def _copy(play: _Play, episode: Episode, merged: RunDirectory) -> None:
    old, new = play.episode.episode_id, episode.episode_id
    for redo in range(play.redos + 1):
        if (path := Journals(play.run.journals.folder, {old: redo}).path(old)).exists():
            write_atomically(Journals(merged.journals.folder, {new: redo}).path(new), path.read_bytes())
    if play.review:
        store_review(merged.path, play.review.model_copy(update={"episode_id": new}))
    if not merged.audit(episode) and (audit := play.run.audit(play.episode)):
        merged.save_audit(episode, audit)
