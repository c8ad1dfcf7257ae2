"""state.json: how the driver is doing, and a cache of where each episode stands.

The journals are the truth. A cached standing counts only while its journal has the size that it had.
"""

import json
from dataclasses import dataclass, field

from kernelsweep.agents.events import Event, Failed, Finished, Imported, Regraded, Reply
from kernelsweep.agents.outcome import UNFINISHED, fold
from kernelsweep.evaluator.files import write_atomically
from kernelsweep.sweep.store.directory import RunDirectory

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
    cost_usd: float | None = None  # None while no reply had a known cost
    elapsed_s: float = 0.0

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    def add(self, event: Event) -> None:
        self.status, self.cause, self.error = "in_progress", None, None
        self.elapsed_s = max(self.elapsed_s, event.elapsed_s)
        if isinstance(event, Reply):
            self.replies += 1
            self.tokens += (event.tokens_in or 0) + (event.tokens_out or 0)
            if event.cost_usd is not None:
                self.cost_usd = (self.cost_usd or 0.0) + event.cost_usd
        elif isinstance(event, Failed | Finished | Imported | Regraded):
            outcome = fold([event])
            self.status, self.cause = outcome.status, outcome.error_cause
            if outcome.status in ("error", "bad_problem"):
                self.error = (outcome.error or "")[:_ERROR_CHARS]


@dataclass
class RunState:
    standings: dict[str, Standing] = field(default_factory=dict)
    elapsed_s: float = 0.0  # that drivers have run, over all resumes
    stop_reason: str | None = None  # why the last driver left; None if it is running, or was killed
    paused: dict[str, str] = field(default_factory=dict)  # each paused model, and why

    @property
    def finished(self) -> bool:
        return all(standing.finished for standing in self.standings.values())

    @property
    def cost_usd(self) -> float | None:
        """None if the price of any reply is unknown."""
        unknown = any(each.replies and each.cost_usd is None for each in self.standings.values())
        return None if unknown else self.known_cost_usd

    @property
    def known_cost_usd(self) -> float:
        return sum(each.cost_usd or 0.0 for each in self.standings.values())


def read_state(run: RunDirectory) -> RunState:
    state = _cached(run)
    cached, state.standings = state.standings, {}
    for episode in run.plan.episodes:
        size = run.journals.size(episode.episode_id)
        standing = cached.get(episode.episode_id)
        if standing is None or standing.journal_bytes != size:
            standing = Standing(size)
            for event in run.journals.read(episode.episode_id) if size else ():
                standing.add(event)
        state.standings[episode.episode_id] = standing
    return state


def dump_state(state: RunState) -> bytes:
    rows = {
        episode_id: [getattr(standing, name) for name in Standing.__slots__]
        for episode_id, standing in state.standings.items()
        if standing.journal_bytes
    }
    return json.dumps({**vars(state), "standings": rows}).encode()


def write_state(run: RunDirectory, dumped: bytes) -> None:
    write_atomically(run.path / STATE_FILE, dumped)


def _cached(run: RunDirectory) -> RunState:
    try:
        data = json.loads((run.path / STATE_FILE).read_bytes())
        standings = {episode_id: Standing(*row) for episode_id, row in data.pop("standings").items()}
        return RunState(standings, **data)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return RunState()
