"""Which model plays, and under which rules."""

import math
import re
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import urlsplit

from kernelsweep.agents.tools import resolve_tools

SCRIPTED_PREFIX = "scripted/"
SCRIPTED_MODELS = ("careful", "repairing", "cheating")

# Raised whenever the packaged prompts change in a way that could change results.
PROMPT_VERSION = 1

# Each has a setting of its own, or would break the loop.
_RESERVED_PARAMS = {
    *("model", "messages", "tools", "stream", "n", "api_base", "base_url", "timeout", "fallbacks"),
    *("num_retries", "max_retries", "temperature", "max_tokens", "reasoning_effort"),
}
_SECRET_NAME = re.compile(r"(^|[-_])(key|apikey|secret|token|password|authorization|credentials)$", re.I)
# A long run of mixed case and digits is a key that was pasted in the wrong place.
_VARIABLE_NAME = re.compile(r"(?!(?=.*[a-z])(?=.*\d).*[A-Za-z\d]{20})[A-Za-z_]\w*")
_RESULT_FIELDS = ("id", "temperature", "max_tokens", "reasoning_effort", "tool_calling", "params")


def model_label(name: str, scripted: bool) -> str:
    """A model's name as it stands beside a result."""
    return f"{name} (scripted)" if scripted and "scripted" not in name else name


@dataclass
class ModelSettings:
    id: str = ""  # any litellm model id, or scripted/NAME
    temperature: float | None = None
    max_tokens: int | None = None  # of one reply
    reasoning_effort: str | None = None
    tool_calling: bool | None = None  # left out, on unless litellm knows that the model has none
    params: dict[str, Any] = field(default_factory=dict)  # further arguments of litellm's completion call

    # The rest cannot change a result, so a resumed sweep may change it.
    api_base: str | None = None
    api_key_env: str | None = None  # the name of the variable that holds the key
    max_concurrency: int = 32
    requests_per_minute: float | None = None
    max_retries: int = 8
    timeout_s: float = 1800.0  # of one request
    prompt_caching: bool = True
    # Dollars for a million tokens. Left out, they come from litellm's packaged table.
    input_price: float | None = None
    output_price: float | None = None
    cached_input_price: float | None = None

    def __post_init__(self) -> None:
        self.id = self.id.strip()
        if not self.id:
            raise ValueError("id must name a model, such as openai/gpt-5")
        if self.scripted and self.id.removeprefix(SCRIPTED_PREFIX) not in SCRIPTED_MODELS:
            choices = ", ".join(SCRIPTED_PREFIX + name for name in SCRIPTED_MODELS)
            raise ValueError(f"id must be one of {choices} for a scripted model, not {self.id!r}")
        _require_positive(self, "max_tokens", "max_concurrency", "requests_per_minute", "timeout_s")
        for name in ("temperature", "max_retries", "input_price", "output_price", "cached_input_price"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} must be zero or more, not {getattr(self, name)}")
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("input_price and output_price must be set together")
        if self.cached_input_price is not None and self.input_price is None:
            raise ValueError("cached_input_price needs input_price and output_price")
        if reserved := sorted(_RESERVED_PARAMS & set(self.params)):
            raise ValueError(f"params cannot hold {reserved[0]}: it is a setting of its own, or fixed")
        self._refuse_secrets()

    def _refuse_secrets(self) -> None:
        """Settings are saved in the run directory. No message here repeats the value."""
        advice = "put the key in an environment variable, and that variable's name in api_key_env"
        if self.api_key_env is not None and not _VARIABLE_NAME.fullmatch(self.api_key_env):
            raise ValueError(f"api_key_env is not the name of a variable: {advice}")
        if secret := _secret_name(self.params):
            raise ValueError(f"params cannot hold {secret}, since settings are saved with the run: {advice}")
        if self.api_base is not None:
            url = urlsplit(self.api_base)
            if url.password or any(_SECRET_NAME.search(pair.split("=")[0]) for pair in url.query.split("&")):
                raise ValueError(f"api_base cannot hold a password or a key: {advice}")
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError("api_base must be a URL such as http://127.0.0.1:8000/v1")

    @property
    def scripted(self) -> bool:
        return self.id.startswith(SCRIPTED_PREFIX)

    def identity(self) -> dict[str, Any]:
        """The fields that affect results."""
        return {name: getattr(self, name) for name in _RESULT_FIELDS}


@dataclass
class AgentSettings:
    # Names of tool sets and of single tools. `submit_kernel` is always offered.
    tools: list[str] = field(default_factory=lambda: ["default"])
    max_turns: int = 10
    max_tool_calls: int = 30
    max_episode_cost_usd: float | None = None
    max_episode_tokens: int | None = None
    max_episode_s: float | None = None  # in the model, in builds and on the device; waiting is free
    prompt: str = ""  # further instructions, added to the task
    prompt_template: str | None = None  # the text of a Jinja template that replaces the packaged task

    def __post_init__(self) -> None:
        names = [self.tools] if isinstance(self.tools, str) else self.tools
        self.tools = [name.strip().lower() for name in names]
        resolve_tools(self.tools)
        if self.prompt_template is not None:
            from kernelsweep.agents.templating import check_task_template  # jinja2 is slow to import

            check_task_template(self.prompt_template)
        _require_positive(
            self, "max_turns", "max_tool_calls", "max_episode_cost_usd", "max_episode_tokens", "max_episode_s"
        )

    def identity(self) -> dict[str, Any]:
        """The fields that affect results: all of them, with tool sets spelt out."""
        own = {name: value for name, value in asdict(self).items() if name in AgentSettings.__annotations__}
        return {**own, "tools": [tool.name for tool in resolve_tools(self.tools)]}


def _require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, not {value}")


def _secret_name(params: dict[str, Any]) -> str | None:
    for name, value in params.items():
        if isinstance(value, str) and _SECRET_NAME.search(str(name)) and name != "prompt_cache_key":
            return name
        if isinstance(value, dict) and (nested := _secret_name(value)):
            return nested
    return None
