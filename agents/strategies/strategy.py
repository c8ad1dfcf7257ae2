"""What a strategy is, and how a variant names one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from kernelsweep.conf.registry import Registry

if TYPE_CHECKING:
    from kernelsweep.agents.context import Context


class Strategy(BaseModel):
    """How an episode spends its budget. A subclass's fields are its options, and each needs a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    #: What is submitted where the variant does not say.
    submit: ClassVar[Literal["last", "best"]] = "best"

    async def run(self, context: "Context") -> None:
        """Plays one episode. It is stopped when the budget is spent, so it may loop for ever.

        To resume, it is run again and answered from the journal. So it must decide by its options and the
        context alone: no clock, no file, and no randomness but `context.random`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run()")

    def tools(self, named: list[str]) -> list[str]:
        """The tools to offer the model, given those that the variant names."""
        return []

    def at_once(self, max_turns: int) -> int:
        """The most turns that it has in flight, for the bound on an episode's cost."""
        return max_turns


STRATEGIES = Registry("strategies", Strategy)


def configure(choice: str | Mapping[str, Any]) -> tuple[str, Strategy]:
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
