"""Money and time, as a terminal shows them."""

from datetime import timedelta


def money(cost_usd: float | None) -> str:
    return "unknown" if cost_usd is None else f"${cost_usd:,.{2 if cost_usd >= 1 or not cost_usd else 4}f}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
