"""Writes the sizes in force into a problem's source, so that a model reads exactly what runs.

Two comments mark a file, which stays an ordinary KernelBench problem:

    tokens = 16384  # on a CPU: 64
    ...
        rows = tokens  # jittered
        width = hidden  # jittered, align=8
"""

import re

# Nothing in it backtracks, since a service runs it on its clients' text.
_CPU_SIZE = re.compile(r"^(?P<target>\w++ *+= *+)(?P<gpu>[^#\n]++)# on a CPU: *+(?P<cpu>[^#\n]++)$", re.M)
_JITTERED = re.compile(
    r"^(?P<target>[ \t]+\w+ *= *)(?P<size>\w+)[ \t]*# jittered(?P<align>, align=\d+)?[ \t]*$", re.M
)
_DRAWS = {
    "popcorn": "popcorn_pri.jitter_int({size}{align})",
    "popcorn2": 'popcorn_pri.trial_dim({size}, "{size}"{align})',
}


def has_jitter_marks(source: str) -> bool:
    return _JITTERED.search(source) is not None


def specialise(source: str, device_type: str, problem_set: str) -> str:
    """Line numbers are kept, so errors still point into the file."""
    side = "cpu" if device_type == "cpu" else "gpu"
    draw = _DRAWS.get(problem_set, "{size}")
    source = _CPU_SIZE.sub(lambda mark: mark["target"] + mark[side].rstrip(" \t"), source)
    return _JITTERED.sub(
        lambda mark: mark["target"] + draw.format(size=mark["size"], align=mark["align"] or ""), source
    )
