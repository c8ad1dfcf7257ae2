"""A resumed sweep may grow. It may not change in a way that would alter results that it already has."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from kernelsweep.conf.identity import affecting
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.config.schema import Config, Variant
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.plan import Episode, Plan, discover, make_plan, problem_kind
from kernelsweep.sweep.store.state import RunState

_DIFF_LINES = 30


def extend_plan(old: Plan, state: RunState, config: Config, find_problems: bool) -> Plan:
    """Problem files are read only if `find_problems` is set, or a new variant needs another set of them."""
    # An episode with nothing paid for and no verdict has no result to protect.
    played = [
        e
        for e in old.episodes
        if (s := state.standings[e.episode_id]).replies or s.finished or e.episode_id in old.redos
    ]
    problems = _problems(old, config, find_problems)
    if changes := [*_changed_settings(old.config, config, played), *_changed_problems(problems, played)]:
        raise UsageError(
            "this change would alter results that the run already has:\n  "
            + "\n  ".join(changes)
            + "\nAdd it under a new name, or start a new run."
        )
    # Ids are kept, so that they hold even if a later version hashes more settings.
    kept = {(episode.model, episode.round): episode for episode in played}
    new = make_plan(config, problems)
    episodes = [kept.get((each.model, each.round), each) for each in new.episodes]
    prompts = new.prompts | {each.variant: old.prompts.get(each.variant, 1) for each in played}
    return dataclasses.replace(old, config=config, episodes=episodes, prompts=prompts)


def _problems(old: Plan, config: Config, find: bool) -> dict[str, list[Problem]]:
    frozen = {problem_kind(old.config.variants[name]): p for name, p in old.problems_by_variant().items()}
    kinds = {name: problem_kind(variant) for name, variant in config.variants.items()}
    for problem_set, device_type in set(kinds.values()) - set(frozen):
        # Problems that lie in no set belong to all of them, so their files need not be there any more.
        others = [p for (_, device), each in frozen.items() if device == device_type for p in each]
        if others and all(problem.problem_set is None for problem in others):
            frozen[problem_set, device_type] = others
    found = discover(config, [name for name, kind in kinds.items() if find or kind not in frozen])
    merged = {}
    for name, kind in kinds.items():
        by_label = {(p.name, p.level): p for p in (*frozen.get(kind, ()), *found.get(name, ()))}
        merged[name] = list(by_label.values())
    return merged


def _changed_settings(old: Config, new: Config, played: list[Episode]) -> Iterator[str]:
    for name in dict.fromkeys(episode.model for episode in played):
        yield from _differences(f"models.{name}", old.models[name], new.models.get(name))
    for name in dict.fromkeys(episode.variant for episode in played):
        yield from _differences(f"variants.{name}", old.variants[name], new.variants.get(name))
    for model, variant in dict.fromkeys((episode.model, episode.variant) for episode in played):
        if model in new.models and variant in new.variants and not new.plays(model, variant):
            yield f"models.{model}.variants: {variant} removed"
    if any(episode.sample >= new.samples for episode in played):
        yield f"samples: {old.samples} -> {new.samples}"


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if new is None:
        yield f"{key}: removed"
        return
    before, after = (
        affecting(each.spelt_out() if isinstance(each, Variant) else each) for each in (old, new)
    )
    for name in before:
        if before[name] != after[name]:
            yield f"{key}.{name}: {before[name]!r:.200} -> {after[name]!r:.200}"


def _changed_problems(problems: Mapping[str, list[Problem]], played: list[Episode]) -> Iterator[str]:
    current = {(variant, p.name, p.level): p for variant, each in problems.items() for p in each}
    changed = {}
    for episode in played:
        old = episode.problem
        new = current.get((episode.variant, old.name, old.level), old)
        if new.digest != old.digest:
            changed[old] = new
    for old, new in changed.items():
        lines = difflib.unified_diff(old.source.splitlines(), new.source.splitlines(), lineterm="", n=0)
        yield f"problem {old.name}:"
        if new.definition != old.definition:
            yield "  its workloads or rules differ"
        yield from (f"  {line}" for line in list(lines)[2 : 2 + _DIFF_LINES])
