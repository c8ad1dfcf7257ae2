"""A damaged precompiled header is made again, once. A small header stands for torch's."""

import os
import shutil
import subprocess
import sys

import pytest

from kernelsweep.evaluator.build import pool
from kernelsweep.evaluator.build.fast import host, precompiled
from kernelsweep.evaluator.build.fast.flags import HostFlags
from kernelsweep.evaluator.build.toolchain import find_toolchain
from tests.evaluator.builds.submissions import unique

HEADER = "small.h"
SHARES_THE_CACHE = """
import pathlib, sys
from kernelsweep.evaluator.build import pool
from kernelsweep.evaluator.build.fast import host
from kernelsweep.evaluator.build.toolchain import find_toolchain
host.OWN_HEADERS = pool.OWN_HEADERS = pathlib.Path(sys.argv[1])
context = pool.BuildContext(pool.BuildPool(1), 60)
compiler = host.HostCompiler(context, find_toolchain(with_cuda=False), [])
print(flush=True)
input()
compiler.precompiled("small.h", [])
print(pool.SETUP in context.steps)
"""


@pytest.fixture
def header(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSWEEP_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / HEADER).write_text("inline int answer() { return 42; }\n")
    for module in (host, pool):
        monkeypatch.setattr(module, "OWN_HEADERS", tmp_path / "include")
    return compiler().precompiled(HEADER, []) / f"{HEADER}.gch"


def compiler():
    return host.HostCompiler(pool.BuildContext(pool.BuildPool(1), 60), find_toolchain(with_cuda=False), [])


def parse_makes_the_header():
    parser = compiler()
    assert (
        parser.first_errors(f"int f() {{ return answer() + {unique()}; }}", HEADER, HostFlags(), []) is None
    )
    return pool.SETUP in parser.context.steps


def is_usable(header):
    """With its text out of reach, g++ has nothing to fall back on."""
    argv = [compiler().tools.cxx, f"-I{header.parent}", "-include", HEADER, "-fsyntax-only", "-xc++", "-"]
    return subprocess.run(argv, input=b"int x = answer();", capture_output=True).returncode == 0


def overwrite(header, start, count):
    before = header.stat()
    with header.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * count)
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGES = {
    "truncated": lambda header: os.truncate(header, header.stat().st_size // 2),
    "emptied": lambda header: os.truncate(header, 0),
    "start overwritten": lambda header: overwrite(header, 0, 8),
    "middle overwritten": lambda header: overwrite(header, header.stat().st_size // 2, 8),
    "missing": lambda header: header.unlink(),
    "seal garbled": lambda header: header.with_name("seal.json").write_text("[1"),
    "folder is a file": lambda header: (shutil.rmtree(header.parent), header.parent.touch()),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_header_is_made_again_once(header, damage, caplog):
    DAMAGES[damage](header)
    assert [parse_makes_the_header(), parse_makes_the_header()] == [True, False]
    assert is_usable(header)
    assert caplog.text.count("is damaged") == 1


def test_damage_that_the_file_system_does_not_show_is_found_when_the_compiler_crashes(header, monkeypatch):
    monkeypatch.setattr(precompiled, "_is_untouched", lambda _: True)
    os.truncate(header, header.stat().st_size // 8)
    assert parse_makes_the_header()
    assert is_usable(header)


def test_a_whole_header_is_read_only_after_it_was_moved_and_is_then_kept(header, monkeypatch):
    shutil.copy(header, header.with_name("copy")).replace(header)
    assert not parse_makes_the_header()
    monkeypatch.setattr(precompiled, "_checksum", lambda _: pytest.fail("the header was read again"))
    assert not parse_makes_the_header()


def test_of_several_processes_one_makes_it_again(header):
    os.truncate(header, 100)
    argv = [sys.executable, "-c", SHARES_THE_CACHE, host.OWN_HEADERS]
    sharers = [subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    for sharer in sharers:
        assert sharer.stdout.readline()
    for sharer in sharers:
        os.write(sharer.stdin.fileno(), b"\n")
    assert sorted(sharer.communicate()[0].strip() for sharer in sharers) == [b"False", b"False", b"True"]
    assert is_usable(header)
