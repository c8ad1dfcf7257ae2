"""The base of every record, and the two faults that are not a submission's."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class HarnessError(Exception):
    """Our fault, or the machine's. It may be retried and never counts against a model."""


class BadProblem(Exception):
    """The reference cannot be used. The message says why."""
