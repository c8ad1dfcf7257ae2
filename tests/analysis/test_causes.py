import pytest

from kernelsweep.analysis.migration import guess_cause

TRIAL = "In trial 2, on inputs of shape [4, 8], [8]"
WRONG = "output is wrong at 3 of 32 elements. The worst is at [0, 1]: expected 1"


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        ("incorrect", f"{TRIAL}: {WRONG}, got 2, off by 1 where 0.0002 is allowed.", "wrong values"),
        ("incorrect", f"{TRIAL} scaled by 3: {WRONG}, got 2.", "wrong on altered inputs"),
        ("incorrect", f"{TRIAL}: {WRONG}, got nan.", "NaN or infinity"),
        (
            "incorrect",
            f"{TRIAL}: output should be a float32 tensor, but is of type int.",
            "wrong shape or type",
        ),
        ("compile_error", "submission.py:9: error: 'n' was not declared in this scope", "undeclared name"),
        ("compile_error", 'submission.py:9: error: expected a ";"', "C++ or CUDA syntax"),
        ("compile_error", "The submission does not define a class named ModelNew.", "no ModelNew"),
        ("compile_error", "in ModelNew\nSyntaxError: invalid syntax", "Python syntax"),
        (
            "crashed",
            "AcceleratorError: CUDA error: an illegal memory access was encountered",
            "illegal memory access",
        ),
        ("crashed", "The process used more host memory than its limit.", "out of memory"),
        ("crashed", "TypeError: forward() takes 2 arguments", "raised an exception"),
        ("timeout", "Importing the submission took over 120 s.", "build"),
        ("timeout", "It did not return within 120 s.", "run"),
        ("incorrect", None, "other"),
        ("correct", None, None),
    ],
)
def test_an_error_is_classed_by_its_text(status, error, cause):
    assert guess_cause(status, error) == cause


def test_a_rejection_is_classed_by_its_flags():
    assert guess_cause("rejected", "anything", ["b", "a", "b"]) == "a, b"
