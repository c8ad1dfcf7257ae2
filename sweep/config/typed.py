"""From plain data to the config's dataclasses, with errors that name the key."""

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from kernelsweep.sweep.errors import UsageError

_Settings = TypeVar("_Settings")


def build(kind: type[_Settings], data: object, key: str = "") -> _Settings:
    """`key` is where `data` lies in the config, such as "models.local"."""
    hints = _hints(kind)
    values = {}
    for name, value in as_mapping(data, key).items():
        if name not in hints:
            raise UsageError(f"unknown key {_join(key, name)}. {_advice(kind, key, name)}")
        values[name] = _convert(hints[name], value, _join(key, name))
    try:
        return kind(**values)
    except ValueError as error:
        named = str(error).split(" ")[0] in hints  # settings start their messages with the field
        raise UsageError(_join(key, str(error)) if named or not key else f"{key}: {error}") from None


def as_mapping(data: object, key: str) -> dict[str, Any]:
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise UsageError(f"{key or 'the config'} must hold keys and values, not a {type(data).__name__}")
    return {str(name): value for name, value in data.items()}


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), list(choices), 1, cutoff)), None)


def field_names(kind: type) -> list[str]:
    return list(_hints(kind))


def takes_list(kind: type, name: str) -> bool:
    hint = _hints(kind).get(name)
    return any(typing.get_origin(each) is list for each in (hint, *typing.get_args(hint)))


def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _is_settings(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint)


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if _is_settings(hint):
        return build(hint, value, key)
    if origin is types.UnionType and _is_settings(arguments[0]):
        return None if value is None else build(arguments[0], value, key)
    if origin is dict and _is_settings(arguments[1]):
        return {name: build(arguments[1], v, _join(key, name)) for name, v in as_mapping(value, key).items()}
    if origin is list and not isinstance(value, list):
        value = [] if value is None else [value]
    elif isinstance(value, str) and list[str] in arguments and str not in arguments and origin is not dict:
        value = [value]
    elif origin is dict and arguments[1] == list[str] and isinstance(value, dict):
        value = {name: each if isinstance(each, list) else [each] for name, each in value.items()}
    if isinstance(value, bool) and bool not in (hint, *arguments):
        raise UsageError(f"{key} cannot be {str(value).lower()}; put quotes round it if it is text")
    try:
        return _adapter(hint).validate_python(value)
    except ValidationError as error:
        expected = error.errors()[0]["msg"].removeprefix("Input ").split(",")[0]
        raise UsageError(f"{key} {expected}, not {value!r}") from None


@functools.cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=ConfigDict(coerce_numbers_to_str=True))


def _advice(kind: type, key: str, name: str) -> str:
    """A key that is spelt well but misplaced is pointed to its place."""
    places = {each: _join(key, each) for each in _hints(kind)}
    if nearest(name, places, 0.8) is None:
        for section, hint in _hints(kind).items():
            inner = hint if dataclasses.is_dataclass(hint) else (typing.get_args(hint) or [None])[-1]
            if isinstance(inner, type) and dataclasses.is_dataclass(inner) and name in _hints(inner):
                return f"Did you mean {section}{'' if inner is hint else '.NAME'}.{name}?"
    return f"Did you mean {places[nearest(name, places) or '']}?"


def _join(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name
