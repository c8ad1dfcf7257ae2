import os
import subprocess
import sys
import threading
import time

import pytest

from kernelsweep.evaluator.build.cache import Cache
from kernelsweep.evaluator.build.jit_cache import jit_folder, keep_jit_cache, seed_jit_cache
from kernelsweep.evaluator.build.pool import BuildContext, BuildPool, Slots
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from tests.evaluator.cases.case import RELU

HOLDS_A_LOCK = """
import time
from kernelsweep.evaluator.build.cache import Cache
with Cache().lock("key"):
    print(flush=True)
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSWEEP_CACHE_DIR", str(tmp_path / "cache"))


def test_a_damaged_entry_is_a_miss():
    cache = Cache()
    cache.put("key", b"library")
    assert cache.get("key") == b"library"
    os.truncate(cache.path("key"), 35)
    assert cache.get("key") is None


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setenv("KERNELSWEEP_CACHE_GB", str(3500 / 2**30))
    cache = Cache()
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(cache.path(key), (age, age))
    cache.get("a")
    cache.put("d", bytes(1000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


@pytest.mark.parametrize("limit", ["lots", "0", "nan"])
def test_a_bad_size_limit_is_named(monkeypatch, limit):
    monkeypatch.setenv("KERNELSWEEP_CACHE_GB", limit)
    with pytest.raises(HarnessError, match="KERNELSWEEP_CACHE_GB"):
        Cache()


def test_a_killed_build_leaves_no_lock():
    with subprocess.Popen([sys.executable, "-c", HOLDS_A_LOCK], stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        holder.kill()
    assert BuildContext(BuildPool(1), 60).cached("key", lambda: b"made") == b"made"


def test_slots_are_never_overdrawn():
    slots, held, peaks = Slots(3), [], []

    def work(wanted):
        with slots.hold(wanted) as taken:
            held.append(taken)
            peaks.append(sum(held))
            time.sleep(0.005)
            held.remove(taken)

    threads = [threading.Thread(target=work, args=(1 + number % 4,)) for number in range(24)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(peaks), max(peaks)) == (24, 3)


def _job(source, precision="fp32"):
    return Job(
        action="check", problem=RELU.problem, source=source, settings=EvalSettings(precision=precision)
    )


def test_tritons_kernels_return_to_their_own_source_alone(tmp_path):
    first, second, other = (jit_folder(tmp_path / name) for name in ("first", "second", "other"))
    (first / "HASH").mkdir(parents=True)
    (first / "HASH" / "k.cubin").write_bytes(b"code")
    (first / "HASH" / "__grp__k.json").write_text(f'{{"k.cubin": "{first}/HASH/k.cubin"}}')
    (tmp_path / "secret").write_text("key")
    (first / "HASH" / "link").symlink_to(tmp_path / "secret")
    keep_jit_cache(_job("source"), first.parent)
    seed_jit_cache(_job("source"), second.parent)
    seed_jit_cache(_job("another source"), other.parent)
    seed_jit_cache(_job("source", "bf16"), other.parent)
    assert sorted(path.name for path in (second / "HASH").iterdir()) == ["__grp__k.json", "k.cubin"]
    assert str(second) in (second / "HASH" / "__grp__k.json").read_text()
    assert list(other.iterdir()) == []
