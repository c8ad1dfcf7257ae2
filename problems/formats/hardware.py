"""What a reference's source shows that it needs of a card."""

import re

from kernelsweep.problems.record import Needs

_BLACKWELL = 10


def needs_of(source: str) -> Needs:
    """It ignores which card a leaderboard ranks on, since most such problems run on any card."""
    if re.search(r"^(from|import) aiter\b", source, re.M):
        return Needs(obstacle=("needs_card", "It needs another card: its reference calls AMD's aiter."))
    multiplies_fp4 = "float4_e2m1" in source and re.search(r"_scaled_mm\s*\(", source)
    return Needs(capability=_BLACKWELL if multiplies_fp4 else 0)
