"""What a variant's settings know of its strategy: its name, its options and what follows from them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from kernelsweep.conf.registry import Registry


class StrategyOptions(BaseModel):
    """All of a `Strategy` but its `run`, whose context holds the settings and so cannot be named by them."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    #: What is submitted where the variant does not say.
    submit: ClassVar[Literal["last", "best"]] = "best"

    def tools(self, named: list[str]) -> list[str]:
        """The tools to offer the model, given those that the variant names."""
        return []

    def at_once(self, max_turns: int) -> int:
        """The most turns that it has in flight, for the bound on an episode's cost."""
        return max_turns


STRATEGIES = Registry("strategies", StrategyOptions, public_name="Strategy")


def configure(choice: str | Mapping[str, Any]) -> tuple[str, StrategyOptions]:
    """From a variant's `strategy`: a name, or a name and options. Raises ValueError."""
    options = {"name": choice} if isinstance(choice, str) else dict(choice)
    if not isinstance(name := options.pop("name", None), str):
        raise ValueError("strategy needs a name beside its options, as in {name: beam, width: 4}")
    name = name.strip().lower()
    kind = type(STRATEGIES[name])
    if unknown := sorted(options.keys() - kind.model_fields.keys()):
        takes = ", ".join(kind.model_fields) or "none"
        raise ValueError(f"strategy {name} has no option {unknown[0]!r}; it takes {takes}")
    try:
        return name, kind(**options)
    except ValidationError as error:
        first = error.errors()[0]
        option, wanted = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Input ")
        raise ValueError(f"strategy {name}: {option} {wanted}, not {first['input']!r}") from None
