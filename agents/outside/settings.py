"""A model's `agent` setting."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

AgentChoice = str | dict[str, Any]


class OutsideAgent(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    name: Literal["codex", "opencode", "mini-swe-agent"] | None = None
    command: list[str] = Field(default=[])  # with a name, it replaces only the program
    args: list[str] = Field(default=[])  # added at the end
    env: dict[str, str] = Field(default={})
    readable: list[str] = Field(default=[])  # files and folders that the program needs
    timeout_s: float = Field(default=1800.0, gt=0)  # of its own work, without waiting for models and tools

    @model_validator(mode="after")
    def _names_a_program(self) -> Self:
        if not (self.name or self.command):
            raise ValueError("it needs a name or a command")
        return self

    @property
    def label(self) -> str:
        return self.name or os.path.basename(self.command[0])


def outside_agent(choice: AgentChoice) -> OutsideAgent:
    """Raises ValueError."""
    try:
        return OutsideAgent.model_validate(
            {"name": choice.strip().lower()} if isinstance(choice, str) else choice
        )
    except ValidationError as error:
        first = error.errors()[0]
        wrong = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise ValueError(f"{' '.join(['agent', *map(str, first['loc'][:1])])}: {wrong}") from None


def anchored(choice: AgentChoice, folder: Path) -> AgentChoice:
    """With absolute paths, so that a run resumes from anywhere. A word is a path if it starts as one."""
    if isinstance(choice, str):
        return choice

    def absolute(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    def word(text: str) -> str:
        is_script = os.path.splitext(text)[1] and os.path.isfile(folder / text)
        return absolute(text) if text.startswith(("./", "../", "~/")) or is_script else text

    agent = outside_agent(choice)
    paths = {
        "command": [word(each) for each in agent.command],
        "args": [word(each) for each in agent.args],
        "readable": [absolute(each) for each in agent.readable],
    }
    return choice | {key: value for key, value in paths.items() if key in choice}
