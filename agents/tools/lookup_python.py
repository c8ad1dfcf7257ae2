"""The confined program behind `lookup_api`. It follows a dotted name, and never calls what it finds."""

import contextlib
import difflib
import importlib
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

ANSWER_FILE = "answer.json"
_MOST_DOC_CHARACTERS = 4000
_MOST_SUGGESTIONS = 8
_MISSING = object()


def answer(name: str, packages: Sequence[str], aliases: Mapping[str, str]) -> tuple[str, bool]:
    """The text for the model, and whether the name exists."""
    first, dot, rest = name.partition(".")
    whole = aliases.get(first, first) + dot + rest
    package = next((each for each in packages if _is_within(whole, [each])), None)
    if package is None:
        if not dot and aliases:  # a bare name is most likely one of the language's own functions
            return answer(f"{next(iter(aliases))}.{name}", packages, aliases)
        return f"Only names in these can be looked up: {', '.join([*packages, *aliases])}.", False
    found, reached = importlib.import_module(package), package
    for part in whole.split(".")[package.count(".") + 1 :]:
        if (member := _member(found, part, packages)) is _MISSING:
            return f"{reached} has no {part}.{_suggestions(found, reached, part, packages)}", False
        found, reached = member, f"{reached}.{part}"
    return _describe(found, reached, packages), True


def _is_within(module: str, packages: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _member(owner: Any, name: str, packages: Sequence[str]) -> Any:
    """What a package merely imports, such as `os`, is no part of it."""
    if isinstance(owner, ModuleType) and not hasattr(owner, name):
        with contextlib.suppress(Exception):  # it is no submodule, or one that needs what is not installed
            importlib.import_module(f"{owner.__name__}.{name}")
    member = getattr(owner, name, _MISSING)
    foreign = isinstance(member, ModuleType) and not _is_within(member.__name__, packages)
    return _MISSING if foreign else member


def _members(owner: Any, packages: Sequence[str]) -> list[str]:
    public = (name for name in dir(owner) if not name.startswith("_"))
    return [name for name in public if _member(owner, name, packages) is not _MISSING]


def _suggestions(owner: Any, reached: str, name: str, packages: Sequence[str]) -> str:
    loaded = sorted((each for each in sys.modules if _is_within(each, packages)), key=len)
    public = (each for each in loaded if "._" not in each)
    elsewhere = [f"{module}.{name}" for module in public if name in vars(sys.modules[module])]
    near = [f"{reached}.{each}" for each in difflib.get_close_matches(name, _members(owner, packages), 4)]
    found = [*elsewhere[: _MOST_SUGGESTIONS - len(near)], *near]
    return f" These exist: {', '.join(found)}." if found else ""


def _describe(found: Any, name: str, packages: Sequence[str]) -> str:
    heading = f"{name}: {type(found).__name__}"
    with contextlib.suppress(TypeError, ValueError):  # it cannot be called, or is compiled code
        # Triton wraps the functions of its own library as it does a kernel.
        signature = inspect.signature(getattr(found, "fn", found))
        shown = [each for each in signature.parameters.values() if not each.name.startswith("_")]
        heading = f"{name}{signature.replace(parameters=shown)}"
    parts = [heading, (inspect.getdoc(found) or "It has no docstring.")[:_MOST_DOC_CHARACTERS]]
    if isinstance(found, ModuleType | type):
        parts.append(f"Members: {', '.join(_members(found, packages))}")
    return "\n\n".join(parts)


if __name__ == "__main__":
    Path(ANSWER_FILE).write_text(json.dumps(answer(*json.loads(sys.argv[1]))), encoding="utf-8")
