"""Which episode starts next."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence

from kernelsweep.sweep.driver.budget import Spending
from kernelsweep.sweep.plan import Episode


class Schedule:
    """Plan order, with one queue for each model.

    With no cap each model gets an equal share of the places, so that a slow provider holds up no other.
    Under a cap the models keep in step instead, a round at a time, so that none spends the others' share.
    """

    def __init__(self, episodes: Sequence[Episode], concurrency: int, spending: Spending) -> None:
        self.running: dict[str, Episode] = {}
        self._concurrency, self._spending = concurrency, spending
        self._load: Counter[str] = Counter()
        self._queues: dict[str, deque[Episode]] = defaultdict(deque)
        self._rounds: dict[object, int] = {}
        self._afforded: set[str] = set()
        for episode in episodes:
            self._queues[episode.model].append(episode)
            self._rounds.setdefault(episode.round, len(self._rounds))

    def take(self, ready: Collection[str], probing: Collection[str] = ()) -> Iterator[Episode]:
        """The episodes to start now. Places are kept for the models whose probe is not back yet."""
        while len(self.running) < self._concurrency:
            heads = [queue[0] for model, queue in self._queues.items() if queue and model in ready]
            episode = self._in_step(heads, probing) if self._spending.capped else self._fair(heads, probing)
            if episode is None:
                return
            self._queues[episode.model].popleft()
            self._load[episode.model] += 1
            self.running[episode.episode_id] = episode
            yield episode

    def ended(self, episode: Episode, again: bool = False) -> None:
        del self.running[episode.episode_id]
        self._load[episode.model] -= 1
        if again:
            self._queues[episode.model].appendleft(episode)

    def _fair(self, heads: list[Episode], probing: Collection[str]) -> Episode | None:
        share = math.ceil(self._concurrency / (len(heads) + len(probing) or 1))
        return min((head for head in heads if self._load[head.model] < share), key=self._round, default=None)

    def _in_step(self, heads: list[Episode], probing: Collection[str]) -> Episode | None:
        if probing or not heads:
            return None
        first = min(heads, key=self._round)
        if first.episode_id not in self._afforded:
            together = [head for head in heads if head.round == first.round]
            if not self._spending.admits(together, self.running.values()):
                return None
            self._afforded = {episode.episode_id for episode in together}
        return first

    def _round(self, episode: Episode) -> int:
        return self._rounds[episode.round]
