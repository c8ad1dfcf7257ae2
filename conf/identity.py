"""What each setting affects, and so whether it is part of an episode's id and of an audit's name."""

import copy
import dataclasses
import enum
from typing import Any, TypeVar

_Value = TypeVar("_Value")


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
    """Every setting that affects at least this much, whether or not it is at its default."""
    fields = dataclasses.fields(settings)
    if silent := [each.name for each in fields if "affects" not in each.metadata]:
        raise TypeError(f"{type(settings).__name__}.{silent[0]} must be declared with `setting`")
    return {each.name: getattr(settings, each.name) for each in fields if each.metadata["affects"] >= least}
