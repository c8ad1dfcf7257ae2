"""Fits host code to the lean header, which compiles in a tenth of the time of torch/extension.h."""

import functools
import re

from kernelsweep.evaluator.build.fast.tokens import tokenize

LEAN_HEADER = "kernelsweep_lean.h"
# Each operator's header includes these and needs none of them. They are empty while the header is made.
LEFT_OUT = ("ATen/Context.h", "ATen/DeviceGuard.h", "ATen/TensorUtils.h")

UMBRELLA = re.compile(
    r'^[ \t]*#[ \t]*include[ \t]*[<"](torch/(extension|torch|all|types)\.h|ATen/ATen\.h)[>"]', re.MULTILINE
)
# Names that mean something else under the whole header, or that our bindings would treat differently.
_NEEDS_WHOLE = re.compile(
    r"\b(py|pybind11|TORCH_LIBRARY\w*|manual_seed|TORCH_VERSION\w*)\b|\btorch *:: *(nn|autograd|cuda)\b"
)
# Where torch's factory functions differ from ATen's of the same name.
_NEEDS_TYPES = re.compile(r"\b(from_blob|requires_grad)\b|\btensor\s*\(")
_ON_DEMAND = {
    "ATen/DeviceGuard.h": re.compile(r"\b(device_of|cat)\b"),
    "ATen/TensorIndexing.h": re.compile(r"\bindexing\b|\. *index(_put_)?\s*\("),
}
_BOUND_NAME = re.compile(r'\.\s*def\s*\(\s*("[^"]*")')
_SHORT_TYPES = """namespace torch {
using namespace at;
using std::nullopt;
using std::optional;
using Dtype = at::ScalarType;
constexpr auto kUInt8 = at::kByte, kInt8 = at::kChar, kInt16 = at::kShort, kInt32 = at::kInt;
constexpr auto kInt64 = at::kLong, kFloat16 = at::kHalf, kFloat32 = at::kFloat, kFloat64 = at::kDouble;
constexpr auto kU8 = kUInt8, kI8 = kInt8, kI16 = kInt16, kI32 = kInt32, kI64 = kInt64;
constexpr auto kF16 = kFloat16, kF32 = kFloat32, kF64 = kFloat64;
}
"""


def lean_versions(text: str) -> list[str]:
    """Texts to try in turn, quickest first. A try costs little, since g++ stops at the first missing name."""
    if _needs_whole_header(text):
        return []
    with_types = "".join(f"#include <{header}>\n" for header in (*LEFT_OUT, "torch/types.h"))
    return [*filter(None, [leanest_version(text)]), with_types + UMBRELLA.sub("", text)]


def leanest_version(text: str, numbered: bool = False) -> str | None:
    """None if the text needs more of torch. With `numbered`, its lines keep their numbers."""
    if _needs_whole_header(text) or _NEEDS_TYPES.search(code := _code_of(text)):
        return None
    wanted = "".join(f"#include <{header}>\n" for header, hint in _ON_DEMAND.items() if hint.search(code))
    return wanted + _SHORT_TYPES + "#line 1\n" * numbered + UMBRELLA.sub("", text)


def _needs_whole_header(text: str) -> bool:
    bound = _BOUND_NAME.findall(text)
    return bool(_NEEDS_WHOLE.search(_code_of(text))) or len(bound) != len(set(bound))


@functools.lru_cache(maxsize=4)
def _code_of(text: str) -> str:
    return " ".join(token.text for token in tokenize(text) if token.kind != "literal")
