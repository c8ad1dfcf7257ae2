"""The logs here are written in compute-sanitizer's layout. test_on_gpu.py runs the real one."""

import os

import pytest

from kernelsweep.evaluator.profiling import sanitizer
from kernelsweep.evaluator.profiling.tools import Unavailable, read_untrusted
from kernelsweep.evaluator.records.build import Extension

SOURCE = "import torch\ny[i] = 1;\ntile[t] = x[t];\nz = tile[0];"
EXTENSIONS = [
    Extension(request_key="a", module_name="a", library=b"_Z4fillPf", lines={"cuda.cu": [0, 0, 2]}),
    Extension(request_key="b", module_name="b", library=b"_Z4racyPf", lines={"cuda.cu": [0, 3, 4]}),
]


def log(*lines):
    return "\n".join(f"========= {line}" for line in ("COMPUTE-SANITIZER", *lines))


def overrun(thread, place="/tmp/a b/cuda.cu:3"):
    return [
        "Invalid __global__ write of size 4 bytes",
        f"    at fill(float *)+0x70 in {place}",
        f"    by thread ({thread},0,0) in block (3,0,0)",
        "",
    ]


@pytest.mark.parametrize("place", ["/tmp/a b/cuda.cu:3", "submission.py:2"])
def test_one_mistake_by_many_threads_is_one_finding_at_its_own_line(place):
    text = log(*overrun(1, place), *overrun(2, place), "ERROR SUMMARY: 2 errors")
    report = sanitizer.describe_findings("memcheck", text, SOURCE, EXTENSIONS)
    assert "1 distinct fault " in report
    assert "at fill(float *) in submission.py:2" in report and "2 | y[i] = 1;" in report


def test_a_line_that_is_not_the_submissions_is_not_passed_off_as_one():
    report = sanitizer.describe_findings("memcheck", log(*overrun(1, "cuda.cu:1")), SOURCE, EXTENSIONS)
    assert "cuda.cu:1" in report and "submission.py" not in report


def test_a_race_names_both_accesses():
    text = log(
        "Error: Race reported between Write access at racy(float *)+0x80 in cuda.cu:2",
        "    and Read access at racy(float *)+0x90 in cuda.cu:3 [1024 hazards]",
    )
    report = sanitizer.describe_findings("racecheck", text, SOURCE, EXTENSIONS)
    assert "3 | tile[t] = x[t];" in report and "submission.py:4 [1024 hazards]" in report


def test_only_the_tools_own_word_makes_a_kernel_clean():
    assert "found no" in sanitizer.describe_clean("memcheck", log("ERROR SUMMARY: 0 errors"))
    for unclear in ("", log("Something new", "ERROR SUMMARY: 1 error")):
        with pytest.raises(Unavailable):
            sanitizer.describe_clean("memcheck", unclear)
    with pytest.raises(Unavailable, match="Device not supported"):
        sanitizer.require_support(log("Error: Device not supported."))


def test_a_log_replaced_by_a_link_or_a_pipe_is_not_read(tmp_path):
    (tmp_path / "plain").write_text("text")
    (tmp_path / "link").symlink_to(tmp_path / "plain")
    os.mkfifo(tmp_path / "pipe")
    assert read_untrusted(tmp_path / "plain") == "text"
    assert [read_untrusted(tmp_path / name) for name in ("link", "pipe", "none")] == ["", "", ""]
