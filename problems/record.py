"""A problem as it travels between processes and rests in a run directory."""

import hashlib

from pydantic import BaseModel, ConfigDict


class Problem(BaseModel):
    """The source alone decides how the problem behaves; the rest only labels it."""

    model_config = ConfigDict(frozen=True)

    name: str
    source: str
    level: int | None = None
    problem_set: str | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()
