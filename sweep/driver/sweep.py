"""Plays a run's unfinished episodes. A fresh run is a resume of empty journals."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import Callable, Sequence

from kernelsweep.agents.events import Discarded, Event, Failed, Reply
from kernelsweep.agents.history import History
from kernelsweep.agents.protocols import Halted
from kernelsweep.evaluator.episode import EpisodeEvaluator
from kernelsweep.evaluator.evaluator import KEPT_BUILDS, MAX_DEATHS, AsyncEvaluator
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.workers import WorkerLost
from kernelsweep.sweep.cluster.episode_actor import Assignment
from kernelsweep.sweep.cluster.episodes import EpisodePool
from kernelsweep.sweep.cluster.remote import Background, until
from kernelsweep.sweep.cluster.workers import ClusterWorkers
from kernelsweep.sweep.driver.activity import WatchedWorkers
from kernelsweep.sweep.driver.audits import Audits
from kernelsweep.sweep.driver.budget import Spending
from kernelsweep.sweep.driver.display import Display
from kernelsweep.sweep.driver.gate import ModelGate
from kernelsweep.sweep.driver.providers import Providers
from kernelsweep.sweep.driver.recorder import Recorder
from kernelsweep.sweep.driver.retiming import Retiming, untimed
from kernelsweep.sweep.driver.running_episode import RunningEpisode
from kernelsweep.sweep.driver.schedule import Schedule
from kernelsweep.sweep.plan import Episode
from kernelsweep.sweep.status_text import served_models, served_note
from kernelsweep.sweep.store.directory import RunDirectory
from kernelsweep.sweep.store.journals import UNREADABLE
from kernelsweep.sweep.store.state import RunState
from kernelsweep.sweep.store.tables import Tables

GRACE_S = 4.0  # after a signal, for replies that are on their way
_TICK_S = 0.2


class Sweep:
    def __init__(
        self,
        run: RunDirectory,
        state: RunState,
        tables: Tables,
        todo: Sequence[Episode],
        display: Display,
        retimed: Sequence[Episode] = (),
    ) -> None:
        """`retimed` are finished episodes that an earlier sweep left untimed."""
        self._run, self._config, self._state = run, run.plan.config, state
        self._todo, self._display = todo, display
        self._judged = list({each.episode_id: each for each in (*todo, *retimed)}.values())
        self.recorder = Recorder(run, state, tables, self.stop)
        self._spending = Spending(run.plan, state.progress, self.recorder.elapsed_s, state.replaced)
        self._schedule = Schedule(todo, self._config.cluster.concurrency, self._spending)
        self._served = served_models(run.plan, state)
        self._running: dict[str, RunningEpisode] = {}
        self._tasks = Background(self._broke)
        self._wake = asyncio.Event()
        self._interruptions = 0
        self._bug: BaseException | None = None

    async def play(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._interrupt, number)
        self._start_actors()
        self._tasks.start(self.recorder.keep_publishing())
        preflight = self._tasks.start(self._open_devices())
        try:
            await self._watch(lambda: self._step(preflight.done()))
            if untimed(self._judged, self._state) and not self._interruptions:
                await self._watch(lambda: not preflight.done())
                retiming = self._tasks.start(self._time_again())
                await self._watch(lambda: not retiming.done())
            await self._await_paid_replies()
        finally:
            await self._tasks.cancel()
            await self._workers.close()
        if self._bug:
            raise self._bug
        if not self._state.finished:
            self.stop(self._spending.reached() or self._spending.refusal or "some episodes could not finish")

    async def _watch(self, busy: Callable[[], bool]) -> None:
        while not self._interruptions and busy():
            self._display.update(len(self._running), self._activity)
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _TICK_S)

    def _activity(self) -> list[str]:
        asked = [name for name, gate in self._gates.items() if gate.in_flight]
        return [*([f"asking {', '.join(asked)}"] if asked else []), *self._watched.activity()]

    async def _time_again(self) -> None:
        if self._interruptions:
            return
        count = len(untimed(self._judged, self._state))
        self._display.notify(f"Timing again what a busy device left untimed: {count}.")
        retiming = Retiming(
            self._run, self._state, self.recorder, self._evaluator, lambda: self._interruptions > 0
        )
        await retiming.play(self._judged)

    def stop(self, reason: str) -> None:
        """No more requests are made. Episodes go on with the replies that they already have."""
        self._state.stop_reason = self._state.stop_reason or reason
        self._wake.set()

    def _interrupt(self, number: signal.Signals) -> None:
        # One `timeout` sends SIGTERM twice, to the process and to its group, so only Ctrl-C can hurry a stop.
        self._interruptions += number == signal.SIGINT or not self._interruptions
        self.stop(f"stopped by {number.name}")

    def _broke(self, error: BaseException) -> None:
        if isinstance(error, OSError):
            self.recorder.fault(error)
        elif not isinstance(error, HarnessError):
            self._bug = self._bug or error
        self._interruptions = self._interruptions or 1
        self.stop(str(error))

    def _start_actors(self) -> None:
        config, notify, tasks = self._config, self._display.notify, self._tasks
        models = {name: config.models[name] for name in dict.fromkeys(each.model for each in self._todo)}
        variants = [config.variants[name] for name in dict.fromkeys(each.variant for each in self._judged)]
        at_once = min(config.cluster.concurrency, len(self._todo))
        begun = any(each.replies for each in self._state.progress.values())
        known = {each.device_key: self._run.device(each.device_key) for each in variants if begun}
        cards = {key: device.name for key, device in known.items() if device and device.kind.is_gpu}
        self._workers = ClusterWorkers(
            config.cluster, variants, notify, cards, self._broke, self._gpus_together()
        )
        self._watched = WatchedWorkers(self._workers)
        self._evaluator = AsyncEvaluator(self._watched, KEPT_BUILDS + at_once)  # room for each episode's last
        self._actors = EpisodePool(models, at_once, tasks)
        self._audits = Audits(self._run, self._evaluator, notify)
        self._providers = Providers(models, self._state.paused, self._actors.probe, notify, tasks)
        self._gates = {
            name: ModelGate(models[name], functools.partial(self._closed, name)) for name in models
        }

    def _gpus_together(self) -> int:
        """The most that one job needs. A sweep without times would spend its tokens for little."""
        variants = self._config.variants
        on_gpus = {name for name, each in variants.items() if each.device_kind.is_gpu}
        judged = {(each.variant, each.problem) for each in self._judged if each.variant in on_gpus}
        counts = [variants[name].ranks_for(problem) for name, problem in judged]
        return 1 if self._config.cluster.share_gpu else max(counts, default=1)

    async def _open_devices(self) -> None:
        await self._workers.open()
        for key in list(self._workers.stations):
            device = await self._workers.device(key)
            if await asyncio.to_thread(self._run.save_device, key, device):
                self.recorder.mark_all_changed()
            self._display.notify(f"Measuring on {device.name}.")
        with self._display.waiting(
            "Trying the toolchain", "torch's headers are precompiled once on each machine"
        ):
            await self._audits.prove(
                self._config.variants[name] for name in {e.variant for e in self._judged}
            )

    def _closed(self, model: str) -> bool:
        return bool(self._state.stop_reason or self._spending.reached() or model not in self._providers.ready)

    def _step(self, devices_ready: bool) -> bool:
        """Starts what may start, and says whether there is anything to wait for."""
        providers = self._providers
        if self._state.stop_reason or self._spending.reached():
            return bool(self._schedule.running)
        if not devices_ready:
            return bool(providers.ready or providers.probing)
        for episode in self._schedule.take(providers.ready, providers.probing):
            self._tasks.start(self._episode(episode))
        return bool(self._schedule.running or providers.probing)

    async def _await_paid_replies(self) -> None:
        def settled() -> bool:
            return self._interruptions > 1 or not any(
                each.awaits_paid_reply for each in self._running.values()
            )

        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(until(settled), GRACE_S)
        self._actors.cut_off()  # so that the budget learns what those replies have cost so far
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(until(settled), GRACE_S)

    async def _episode(self, episode: Episode) -> None:
        key, progress = episode.episode_id, self._state.live(episode.episode_id)
        if progress.damage:
            self._display.notify(
                f"The journal of {key} is damaged: {progress.damage}. "
                "It goes on from before that, and a copy is kept beside it."
            )
        try:
            past = await self.recorder.past(key)
            if progress.cause != UNREADABLE:
                await self._play(episode, await self._audits.of(episode), past)
        except HarnessError as error:
            if not self._interruptions and not progress.finished:
                with contextlib.suppress(Halted):
                    await self._record(episode, Failed(cause="harness", error=str(error)))
        self.recorder.forget(key)
        self._spending.add_episode(episode)
        # An episode that was halted, or failed while its model was paused, is queued again.
        given_up = progress.status == "error" and episode.model in self._providers.ready
        self._schedule.ended(episode, again=not (progress.finished or given_up))
        self._display.episode_ended(episode, progress)
        self._wake.set()

    async def _play(self, episode: Episode, audit: Audit, past: list[Event]) -> None:
        settings = self._config.variants[episode.variant].eval_settings()
        device = await self._evaluator.device(settings.device_key)
        pinned_by = episode.episode_id if self._config.cluster.gpu_mode == "pinned" and audit.usable else None
        async with contextlib.AsyncExitStack() as stack:
            if pinned_by:
                await stack.enter_async_context(self._workers.pinned(pinned_by, episode.problem, settings))
            evaluator = EpisodeEvaluator(self._evaluator, episode.problem, settings, device, pinned_by)
            for step in History(past).steps.values():
                if step.kernel_code and step.evaluation and step.evaluation.action == "measure":
                    evaluator.remember(step.kernel_code, step.evaluation)
            self._running[episode.episode_id] = running = RunningEpisode(
                evaluator,
                self._gates[episode.model],
                record=functools.partial(self._record, episode),
                pause=functools.partial(self._providers.pause, episode.model),
                interrupted=lambda: self._interruptions > 0,
            )
            try:
                await self._assign(episode, device, audit, past, running)
            finally:
                await running.settle(abandon=True)
                del self._running[episode.episode_id]

    async def _assign(
        self, episode: Episode, device: DeviceInfo, audit: Audit, past: list[Event], running: RunningEpisode
    ) -> None:
        """Hands the episode to an actor, and to another from where its journal ends if that one dies."""
        key, variant = episode.episode_id, self._config.variants[episode.variant]
        progress, deaths = self._state.progress[key], 0
        while not self._interruptions:
            before = progress.journal_bytes
            assignment = Assignment(key, episode.model, episode.problem, variant, device, audit, past)
            try:
                return await self._actors.play(assignment, running)
            except WorkerLost:
                await running.settle()
                deaths = deaths + 1 if progress.journal_bytes == before else 1  # since its last progress
                if deaths >= MAX_DEATHS:
                    raise
                past = await self.recorder.past(key)

    async def _record(self, episode: Episode, event: Event) -> None:
        await self.recorder.record(episode.episode_id, event)
        if isinstance(event, Reply):
            self._spending.add_reply(episode.model, event)
            self._providers.answered(episode.model)
            self._note_served(episode.model, event.served_model)
        elif isinstance(event, Discarded):
            self._spending.add_reply(episode.model, event)
        elif isinstance(event, Failed):
            self._providers.failed(episode.model, event.cause, event.error)

    def _note_served(self, model: str, name: str | None) -> None:
        if name and name not in self._served[model]:
            self._served[model].add(name)
            if note := served_note(self._run.plan, model, self._served[model]):
                self._display.notify(note)
