"""Checks that settings share. Each message starts with the setting's name."""

import math
from collections.abc import Collection


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, not {value}")


def choice(name: str, value: str, choices: Collection[str]) -> str:
    chosen = value.strip().lower()
    if chosen not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return chosen
