"""An ablation's factors, which a table holds as one JSON object, as columns of their own."""

import contextlib
import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kernelsweep.analysis.errors import AnalysisError

# A swept name holds its factors, as in `search[max_turns=3]`. These columns hold it without them.
BASE_NAMES = {"model": "base_model", "variant": "base_variant"}


def factor_names(episodes: pa.Table) -> list[str]:
    return _names(_parse(episodes["factors"].unique()))


def factor_columns(episodes: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Where a column has a factor's name, as `max_turns` does, it serves the episodes that were not swept."""
    texts = episodes["factors"].unique()
    objects = _parse(texts)
    places, columns = pc.index_in(episodes["factors"], texts), {}
    for name in _names(objects):
        columns[name] = _array([each.get(name) for each in objects]).take(places)
        if name in episodes.column_names:
            swept = pa.array([name in each for each in objects]).take(places)
            # If their types differ, the two mean different things, and the factor stands alone.
            with contextlib.suppress(pa.ArrowException):
                columns[name] = pc.if_else(swept, columns[name].cast(episodes[name].type), episodes[name])
    return columns


def _parse(texts: pa.Array) -> list[dict[str, Any]]:
    objects = []
    for text in texts.to_pylist():
        try:
            objects.append({**json.loads(text or "{}")})
        except (TypeError, ValueError):
            raise AnalysisError(f"factors holds {text!r}, and should hold a JSON object") from None
    return objects


def _names(objects: list[dict[str, Any]]) -> list[str]:
    return sorted({name for each in objects for name in each})


def _array(values: list[Any]) -> pa.Array:
    """Numbers stay numbers, so that they sort and compare as such. Any mixture becomes text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {bool} or (kinds and kinds <= {int, float}):
        return pa.array(values)
    texts = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    return pa.array(texts, pa.string())
