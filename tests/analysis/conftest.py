import itertools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kernelsweep.sweep.cli import main


@pytest.fixture
def bare(tmp_path):
    """Writes rows as a Parquet file that has only the columns that they name."""
    numbers = itertools.count()

    def write(rows, name=None):
        rows = [{"model": "m", "variant": "v", **row} for row in rows]
        names = dict.fromkeys(name for row in rows for name in row)
        path = tmp_path / (name or f"table{next(numbers)}.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
        return path

    return write


@pytest.fixture
def cli(capsys):
    def run(*words, code=0):
        assert main([str(word) for word in words]) == code
        return capsys.readouterr()

    return run
