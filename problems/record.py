"""A problem as it travels between processes and rests in a run directory."""

import hashlib
import unicodedata
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

DEFAULT_FORMAT = "kernelbench"


def file_name_text(name: str) -> str:
    """macOS decomposes accents, and a name that is not UTF-8 could not be written to a table."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="replace"))


class Problem(BaseModel):
    """The source alone decides how the problem behaves; the rest only labels it."""

    model_config = ConfigDict(frozen=True)

    name: Annotated[str, BeforeValidator(file_name_text)]
    source: str  # a Python module that defines Model, get_inputs and get_init_inputs
    level: int | None = None
    problem_set: str | None = None
    format: str = DEFAULT_FORMAT  # of the files that it was read from
    tags: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()
