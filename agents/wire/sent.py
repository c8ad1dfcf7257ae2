"""The effort and reply limit in a request as it was sent. litellm renames both, and fills in some."""

from typing import Any

from kernelsweep.agents.wire.values import Json, as_object

# Bedrock, Gemini and Ollama keep their settings one level down.
_SECTIONS = ("inferenceConfig", "additionalModelRequestFields", "generationConfig", "options")
_LIMITS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("maxTokens", "maxOutputTokens", "num_predict"),
)
_EFFORTS = (
    *("reasoning_effort", "reasoning.effort", "output_config.effort", "thinkingConfig.thinkingLevel"),
    *("reasoningConfig.maxReasoningEffort", "think"),
)
_BUDGETS = ("thinking.budget_tokens", "reasoning.max_tokens", "thinkingConfig.thinkingBudget")


def max_tokens(request: Json) -> int | None:
    return _find(request, _LIMITS, int)


def reasoning_effort(request: Json, asked_for: str | None) -> str | None:
    """An effort that litellm turned into a budget of tokens keeps its name."""
    if effort := _find(request, _EFFORTS, str):
        return effort
    if (budget := _find(request, _BUDGETS, int)) is not None:
        return asked_for or f"{budget} tokens"
    switch = _find(request, ("thinking.type", "think"), str | bool)
    return {"disabled": "none", False: "none", True: "enabled"}.get(switch, switch)


def _find(request: Json, paths: tuple[str, ...], kind: Any) -> Any:
    for section in (request, *(request.get(name) for name in _SECTIONS)):
        for path in paths:
            value = section
            for name in path.split("."):
                value = as_object(value).get(name)
            if isinstance(value, kind):
                return value
    return None
