"""state.json: how the driver is doing, and a cache of where each episode stands.

The journals are the truth. A cached standing counts only while its journal has the size that it had.
"""

import json
from dataclasses import dataclass, field

from kernelsweep.agents.history import History
from kernelsweep.agents.outcome import UNFINISHED, outcome_of
from kernelsweep.evaluator.records.atomic_files import write_atomically
from kernelsweep.sweep.store.directory import RunDirectory
from kernelsweep.sweep.store.journals import UNREADABLE

STATE_FILE = "state.json"
_ERROR_CHARS = 300


@dataclass(slots=True)
class Standing:
    journal_bytes: int = 0
    status: str = "pending"
    cause: str | None = None  # of an `error`
    error: str | None = None  # of an `error` or a `bad_problem`
    replies: int = 0
    tokens: int = 0
    cost_usd: float | None = None  # as in the tables: None if any reply's is unknown
    known_cost_usd: float = 0.0
    elapsed_s: float = 0.0
    damage: str | None = None  # to its journal
    prompts_versions: list[str] = field(default_factory=list)
    rules_versions: list[int] = field(default_factory=list)  # of its result, or until then of its steps

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    def update(self, history: History) -> None:
        outcome = outcome_of(history)
        self.status, self.cause, self.damage = outcome.status, outcome.error_cause, outcome.damage
        self.error = (outcome.error or "")[:_ERROR_CHARS] if self.status in ("error", "bad_problem") else None
        self.replies, self.tokens, self.elapsed_s = outcome.turns, history.known_tokens, history.elapsed_s
        self.cost_usd, self.known_cost_usd = outcome.cost_usd, history.known_cost_usd
        self.prompts_versions = list(history.prompts_versions)
        self.rules_versions = (
            [outcome.rules_version] if outcome.rules_version else sorted(history.rules_versions)
        )


@dataclass
class RunState:
    standings: dict[str, Standing] = field(default_factory=dict)
    elapsed_s: float = 0.0  # that drivers have run, over all resumes
    stop_reason: str | None = None  # why the last driver left; None if it is running, or was killed
    paused: dict[str, str] = field(default_factory=dict)  # each paused model, and why
    replaced: list[Standing] = field(default_factory=list)  # by redos; what they cost is still spent

    @property
    def finished(self) -> bool:
        return all(standing.finished for standing in self.standings.values())

    @property
    def billed(self) -> list[Standing]:
        return [*self.standings.values(), *self.replaced]

    @property
    def cost_usd(self) -> float | None:
        """None if the price of any reply is unknown, or if all results were made elsewhere."""
        asked = [each for each in self.billed if each.replies]
        imported = not asked and any(
            s.finished and s.status != "bad_problem" for s in self.standings.values()
        )
        return None if imported or any(each.cost_usd is None for each in asked) else self.known_cost_usd

    @property
    def known_cost_usd(self) -> float:
        return sum(each.known_cost_usd for each in self.billed)


def read_state(run: RunDirectory) -> RunState:
    state = _cached(run)
    cached, state.standings = state.standings, {}
    for episode in run.plan.episodes:
        size = run.journals.size(episode.episode_id)
        # After a redo, a cached standing may be that of another journal of the same size.
        standing = None if episode.episode_id in run.plan.redos else cached.get(episode.episode_id)
        if standing is None or standing.journal_bytes != size:
            standing = Standing(size)
            if size:
                standing.update(History(run.journals.read(episode.episode_id)))
        state.standings[episode.episode_id] = standing
    for events in run.journals.replaced():
        state.replaced.append(Standing())
        state.replaced[-1].update(History(events))
    return state


def dump_state(state: RunState) -> bytes:
    rows = {
        episode_id: [getattr(standing, name) for name in Standing.__slots__]
        for episode_id, standing in state.standings.items()
        if standing.journal_bytes and standing.cause != UNREADABLE  # it may become readable at the same size
    }
    return json.dumps({**vars(state), "standings": rows, "replaced": []}).encode()


def write_state(run: RunDirectory, dumped: bytes) -> None:
    write_atomically(run.path / STATE_FILE, dumped)


def _cached(run: RunDirectory) -> RunState:
    try:
        data = json.loads((run.path / STATE_FILE).read_bytes())
        # Rows of another length come from another version, and are worked out again.
        rows = data.pop("standings").items()
        standings = {key: Standing(*row) for key, row in rows if len(row) == len(Standing.__slots__)}
        return RunState(standings, **data)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return RunState()
