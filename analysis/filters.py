"""`--where`: conditions such as `level=1,2`, `model!=a`, `speedup>=10` and `problem~moe`."""

import functools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelsweep.analysis.errors import AnalysisError

_CONDITION = re.compile(r"\s*([\w.]+)\s*(==|!=|>=|<=|=|>|<|~)\s*(.*?)\s*", re.DOTALL)
_SEPARATOR = re.compile(r",(?![^\[]*\])")  # not inside a swept name, such as search[width=2,max_turns=3]
_ORDERINGS = {">": pc.greater, ">=": pc.greater_equal, "<": pc.less, "<=": pc.less_equal}


@dataclass(frozen=True)
class Condition:
    column: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (match := _CONDITION.fullmatch(text)):
            raise AnalysisError(f"{text!r} is not a condition: write COLUMN=VALUE, or use != > >= < <= ~")
        return cls(*match.groups())

    def mask(self, table: pa.Table) -> np.ndarray:
        """A list, such as `flags`, matches if any of its items does."""
        column = table[self.column].combine_chunks()
        try:
            if pa.types.is_list(column.type):
                owners = pc.list_parent_indices(column).to_numpy()
                matches = np.isin(np.arange(len(column)), owners[self._matches(column.flatten())])
            else:
                matches = self._matches(column)
        except (pa.ArrowException, ValueError):
            raise AnalysisError(
                f"{self.column} holds {column.type}, so `{self.operator} {self.value}` does not apply to it"
            ) from None
        return ~matches if self.operator == "!=" else matches

    def _matches(self, column: pa.Array) -> np.ndarray:
        if self.operator == "~":
            found = pc.match_substring(column.cast(pa.string()), self.value, ignore_case=True)
        elif self.operator in _ORDERINGS:
            found = _compare(_ORDERINGS[self.operator], column, self.value)
        else:
            choices = [each.strip() for each in _SEPARATOR.split(self.value)]
            if pa.types.is_string(column.type):
                choices.append(self.value)  # a name may hold a comma
            tests = (
                column.is_null() if each == "null" else _compare(pc.equal, column, each) for each in choices
            )
            found = functools.reduce(pc.or_kleene, tests)
        return found.fill_null(False).to_numpy(zero_copy_only=False)


def _compare(operator: object, column: pa.Array, text: str) -> pa.Array:
    assert callable(operator)
    if pa.types.is_integer(column.type) and not text.lstrip("-").isdecimal():
        column = column.cast(pa.float64(), safe=False)
    if pa.types.is_timestamp(column.type) and not re.search(r"[T ].*(Z|[+-]\d\d:?\d\d)$", text):
        column = column.cast(pa.timestamp(column.type.unit))  # a time with no zone is in UTC
    return operator(column, pa.scalar(text).cast(column.type))
