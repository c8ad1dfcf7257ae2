"""Which settings are part of an episode's id and of an audit's name.

Every setting says what it affects. One that is added later counts only where it differs from its default,
so that it leaves every existing id and audit as it was. A default can therefore never change.
"""

import copy
import dataclasses
import enum
from typing import Any, TypeVar

_Value = TypeVar("_Value")

# Format 1 hashed these at their defaults too. Nothing is ever added here.
_ALWAYS_HASHED = frozenset(
    {
        *("id", "temperature", "max_tokens", "reasoning_effort", "tool_calling", "params"),
        *("tools", "max_turns", "max_tool_calls", "max_episode_cost_usd", "max_episode_tokens"),
        *("max_episode_s", "prompt", "prompt_template", "problem_set"),
        *("backend", "precision", "trials", "atol", "rtol", "tf32", "compile_baseline", "seed"),
        *("require_custom_kernel", "review_speedup", "profile_submission", "timing_budget_s", "timeout_s"),
        *("build_timeout_s", "memory_limit_gb", "cpu_threads"),
    }
)


class Affects(enum.IntEnum):
    NOTHING = 0  # a resumed sweep may change it
    RESULTS = 1
    AUDIT = 2  # how the reference behaves or is judged, and so the results too


def setting(default: _Value, affects: Affects) -> _Value:
    """A field of a settings dataclass."""
    metadata = {"affects": affects}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def affecting(settings: Any, least: Affects = Affects.RESULTS) -> dict[str, Any]:
    """Every setting that affects this much, for comparing two configs or keying a cache in memory."""
    return {each.name: getattr(settings, each.name) for each in _fields(settings, least)}


def identity(settings: Any, least: Affects = Affects.RESULTS) -> dict[str, Any]:
    """Those of them that are hashed into whatever is stored."""
    return {
        each.name: value
        for each in _fields(settings, least)
        for value in [getattr(settings, each.name)]
        if each.name in _ALWAYS_HASHED or value != _default(each)
    }


def added_since_format_1(settings: Any, least: Affects = Affects.RESULTS) -> dict[str, Any]:
    return {name: value for name, value in identity(settings, least).items() if name not in _ALWAYS_HASHED}


def _fields(settings: Any, least: Affects) -> list[dataclasses.Field[Any]]:
    fields = dataclasses.fields(settings)
    if silent := [each.name for each in fields if "affects" not in each.metadata]:
        raise TypeError(f"{type(settings).__name__}.{silent[0]} must be declared with `setting`")
    return [each for each in fields if each.metadata["affects"] >= least]


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
