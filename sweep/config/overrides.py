"""KEY=VALUE words from the command line, in Hydra's grammar but with no need for its `+`."""

from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.sweep.config.schema import Variant
from kernelsweep.sweep.config.typed import field_names
from kernelsweep.sweep.errors import UsageError

Tree = dict[str, Any]

# The sections that hold entries by name.
NAMED_SECTIONS: dict[str, type] = {"models": ModelSettings, "variants": Variant}
# Taken as typed, so that 007 stays a name and a comma stays in its sentence.
_TEXT_KEYS = ("run_dir", "prompt", "prompt_template")


@dataclass(frozen=True)
class Override:
    path: tuple[str, ...]
    value: Any = None
    adds: bool = False  # written with Hydra's `+`
    removes: bool = False  # written with Hydra's `~`

    def apply(self, tree: Tree) -> None:
        *parents, last = self.path
        for name in parents:
            if not isinstance(tree.get(name), dict):
                tree[name] = {}
            tree = tree[name]
        if self.removes and last not in tree:
            raise UsageError(f"cannot remove {'.'.join(self.path)}: it is not set")
        if self.removes:
            del tree[last]
        elif isinstance(self.value, dict) and isinstance(tree.get(last), dict):
            for name, value in self.value.items():
                Override((last, name), value).apply(tree)
        else:
            tree[last] = self.value


def parse_override(word: str) -> Override:
    key, equals, text = word.partition("=")
    removes = key.startswith("~")
    if not key.strip("+~ ") or not (equals or removes):
        hint = " For a config file, write --config FILE." if word.endswith((".yaml", ".yml")) else ""
        raise UsageError(f"{word!r} is not of the form KEY=VALUE.{hint}")
    path = _split(key.strip("+~ "))
    plain = path[-1] in _TEXT_KEYS and text[:1] not in ("'", '"') and text != "null"
    return Override(path, text if plain else parse_value(text), key.startswith("+"), removes)


def parse_value(text: str) -> Any:
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
        return parsed.value() if not parsed.is_sweep_override() else list(parsed.sweep_string_iterator())
    except HydraException:
        pass  # its grammar has no accents, brackets or spaces in keys, where people's paths and names do
    try:
        return yaml.safe_load(text) if text[:1] in "[{" else text
    except yaml.YAMLError:
        raise UsageError(f"cannot read {text!r} as a list or a mapping; check its brackets") from None


def _split(key: str) -> tuple[str, ...]:
    """A name such as gpt-5.2 holds dots itself, so it reaches up to the first part that is a setting."""
    section, *parts = key.split(".")
    if section not in NAMED_SECTIONS or not parts:
        return (section, *parts)
    settings = field_names(NAMED_SECTIONS[section])
    for end in range(1, len(parts)):
        if parts[end] in settings:
            return (section, ".".join(parts[:end]), *parts[end:])
    if len(parts) == 1 or parts[-1][:1].isdigit():
        return (section, ".".join(parts))
    return (section, ".".join(parts[:-1]), parts[-1])
