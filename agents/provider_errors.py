"""Which kind of failure a provider's answer is.

litellm's exception classes mislead: a spent quota is a RateLimitError or a BadRequestError, a refused
connection an InternalServerError, and a bad key can be a 400. So the status and the words decide.
"""

import email.utils
import math
import re
import time
from collections.abc import Iterable

from kernelsweep.agents.keys import scrub
from kernelsweep.agents.offline_litellm import litellm
from kernelsweep.agents.protocols import ProviderError

MAX_MESSAGE_CHARS = 600
LONGEST_RETRY_AFTER_S = 3600.0  # a longer wait is a daily quota, whatever it is called

_QUOTA = re.compile(
    r"insufficient[_ ](quota|balance|credits|funds)|credit balance is too low|billing_hard_limit"
    r"|(spend(ing)?|usage) limits?|per ?day|out of credits",
    re.I,
)
# Gemini uses these words for its limit per minute too, and then says when to come back.
_QUOTA_UNLESS_BRIEF = re.compile(r"exceeded your current quota(?!.*(retry in|retrydelay))", re.I | re.S)
_AUTH = re.compile(
    r"api[ _]key (not valid|expired)|api_key_invalid|(invalid|incorrect) (x-)?api[ _-]key", re.I
)
_CONTEXT = re.compile(
    r"context[_ ](length|window|size)|maximum model length|(prompt|input) is too long", re.I
)
_RETRY_DELAY = re.compile(r"retry(?:Delay\W+| in )(\d+(?:\.\d+)?)s", re.I)

_ADVICE = {
    "auth": "The provider refused the key; check it, then resume.",
    "quota": "The quota is spent; raise it or wait, then resume.",
    "context": "The prompt does not fit the model's context; lower max_tokens or raise the context size.",
}


def classify(error: Exception, secrets: Iterable[str]) -> ProviderError:
    text = " ".join(scrub(str(error), secrets).split()) or type(error).__name__
    evidence = f"{text} {getattr(error, 'body', '')}"  # only the body holds the provider's error code
    retry_after_s = _retry_after(error, evidence)
    cause = _cause(error, evidence, retry_after_s)
    text = re.sub(r"^(litellm\.\w+: )+", "", text)[:MAX_MESSAGE_CHARS]
    advice = _ADVICE.get(cause, "")
    if cause == "request" and re.search(r"\btool", text, re.I):
        advice = "If this model cannot call tools, set its tool_calling to false."
    return ProviderError(cause, f"{advice} {text}".strip(), retry_after_s)


def _cause(error: Exception, text: str, retry_after_s: float | None) -> str:
    status = getattr(error, "status_code", None)
    if not isinstance(status, int):
        status = 500
    refused = 400 <= status < 500
    if status == 402 or (refused and (_QUOTA.search(text) or _QUOTA_UNLESS_BRIEF.search(text))):
        return "quota"
    if status in (401, 403) or (refused and _AUTH.search(text)):
        return "auth"
    if (retry_after_s or 0) > LONGEST_RETRY_AFTER_S:
        return "quota"
    if status == 429:
        return "rate_limit"
    if isinstance(error, litellm.ContextWindowExceededError) or status == 413:
        return "context"
    if refused and status not in (408, 409, 425, 499):
        return "context" if _CONTEXT.search(text) else "request"
    return "provider"


def _retry_after(error: Exception, text: str) -> float | None:
    found = getattr(error, "litellm_response_headers", None)
    found = found or getattr(getattr(error, "response", None), "headers", None) or {}
    headers = {name.lower(): value for name, value in found.items()}
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _number(value)) is not None:
        return seconds
    if date := email.utils.parsedate_tz(value):
        return max(0.0, email.utils.mktime_tz(date) - time.time())
    return float(delay[1]) if (delay := _RETRY_DELAY.search(text)) else None


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
