"""Reads JSON values that are not of the type that they should be."""

import json
import re
from typing import Any

Json = dict[str, Any]

# Python's parser, litellm's copies and the journal's reader each give up at a few hundred levels.
MAX_DEPTH = 48
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]', re.S)
_TEXT_FIELDS = ("text", "content", "thinking", "summary", "refusal", "value")


def shallow(text: str) -> str:
    """JSON text, with a note in place of whatever lies deeper than MAX_DEPTH."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return text
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == MAX_DEPTH + 1:
                kept += [text[start : token.start()], '"[nested too deeply]"']
        elif token[0] in "]}":
            if depth == MAX_DEPTH + 1:
                start = token.end()
            depth -= 1
    return "".join(kept) + (text[start:] if depth <= MAX_DEPTH else "")


def parse(text: str) -> Json | None:
    """None unless the text is a JSON object."""
    try:
        value = json.loads(shallow(text), strict=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def as_text(value: Any) -> str:
    """The words in a string, a list of parts or an object."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return "".join(map(as_text, value))
    if isinstance(value, dict) and (fields := [name for name in _TEXT_FIELDS if name in value]):
        return as_text(value[fields[0]])
    return json.dumps(value)


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Json]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def arguments_text(arguments: Any) -> str:
    return shallow(arguments if isinstance(arguments, str) else json.dumps(arguments))


def arguments_object(arguments: Any) -> Json:
    """For formats whose arguments must be an object. An empty one would stand for "the last kernel"."""
    if arguments is None or arguments == "":
        return {}
    text = arguments_text(arguments)
    parsed = parse(text)
    return {"invalid_json": text} if parsed is None else parsed


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
