import itertools

import pytest

from tests.sweep.harness import kernelsweep, rows

pytestmark = pytest.mark.gpu


def spans(table):
    return sorted(
        (row["started_at"].timestamp(), row["started_at"].timestamp() + row["wall_s"]) for row in table
    )


def outcomes(table):
    return [(row["model"], row["problem"], row["backend"], row["status"], row["error"]) for row in table]


def test_the_embedded_default_in_cuda_and_triton_shares_one_gpu(tmp_path):
    print(kernelsweep("run", f"run_dir={tmp_path}", "variants=[original,triton]", "cluster.max_devices=1"))
    table = rows(tmp_path)
    assert len(table) == 18 and {row["backend"] for row in table} == {"cuda", "triton"}
    assert all((row["status"] == "correct") == (row["model"] != "cheating") for row in table), outcomes(table)
    assert len({row["device"] for row in table}) == 1 and all(row["driver"] for row in table)
    assert max(sum(start <= at < end for start, end in spans(table)) for at, _ in spans(table)) >= 8


def test_pinned_mode_gives_an_episode_the_gpu_for_its_whole_life(tmp_path):
    words = ["models=[careful]", "problems.ids=[1,2]", "cluster.gpu_mode=pinned", "cluster.max_devices=1"]
    print(kernelsweep("run", f"run_dir={tmp_path}", *words))
    table = rows(tmp_path)
    assert [row["status"] for row in table] == ["correct"] * 2, outcomes(table)
    assert all(earlier[1] <= later[0] + 0.05 for earlier, later in itertools.pairwise(spans(table)))
