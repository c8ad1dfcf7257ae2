"""What the host's file and the device's file each keep of one declaration."""

from kernelsweep.evaluator.build.outcome import Unsure
from kernelsweep.evaluator.build.outline import Declaration
from kernelsweep.evaluator.build.tokens import Edit, removal, words_of

TORCH_NAMESPACES = {"torch", "at", "c10"}
_INLINE = {"inline", "__inline__", "__forceinline__"}
_REPEATABLE = {"const", "constexpr", "struct", "class", "union", "enum", "typedef", "using", "namespace"}
# If the device's file does not define what is declared so, the link fails and the stock build decides.
_MUST_LINK = '__attribute__((visibility("hidden")))'


def for_host(found: Declaration) -> list[Edit]:
    if found.is_device_variable:
        return [] if "__shared__" in found.specifiers else [_reference_to_symbol(found)]
    if _is_defined_by_device_side(found):
        return [*_declared_only(found), *_without(found, {"static"})]
    return _members_for_host(found)


def for_device(found: Declaration, also_on_host: bool) -> list[Edit]:
    if found.is_kernel:
        return _without(found, {"static", *_INLINE})
    if found.is_device_variable and also_on_host and "__shared__" not in found.specifiers:
        name, end = _only_name(found), found.tokens[-1].end
        return [Edit(end, end, f" void* kernelsweep_symbol_{name}() {{ return (void*)&{name}; }}")]
    # Device code that names a host function must find it, for the same overloads and the same errors.
    return _without_body(found) if is_host_function(found) else []


def words_seen_by_host(found: Declaration) -> set[str]:
    if _is_defined_by_device_side(found) or found.is_device_variable:
        return words_of(found.head) - found.names
    if found.members:
        return words_of(found.head).union(*map(words_seen_by_host, found.members))
    return found.words


def is_host_function(found: Declaration) -> bool:
    return found.is_function and not found.has_device_code and "constexpr" not in found.specifiers


def may_be_on_device(found: Declaration) -> bool:
    if is_host_function(found):
        return not found.specifiers & {*TORCH_NAMESPACES, "Tensor", "std"} and not is_member(found)
    return bool(found.specifiers & _REPEATABLE)


def is_explicit_instantiation(found: Declaration) -> bool:
    return found.has_device_code and found.starts_with("template") and not found.starts_with("template", "<")


def is_member(found: Declaration) -> bool:
    """Whether it defines a method outside its class."""
    pairs = zip(found.head, found.head[1:], strict=False)
    return any(before.text == "::" and token.text in found.names for before, token in pairs)


def _is_defined_by_device_side(found: Declaration) -> bool:
    """A function for both sides is compiled by g++ too only if it may be defined twice."""
    twice = "__host__" in found.specifiers and found.specifiers & {
        *_INLINE,
        "static",
        "template",
        "constexpr",
    }
    return found.is_kernel or (found.is_device_function and not twice)


def _members_for_host(found: Declaration) -> list[Edit]:
    edits = []
    for member in found.members:
        device_only = member.is_device_function and "__host__" not in member.specifiers
        edits += _declared_only(member) if device_only else _members_for_host(member)
    return edits


def _declared_only(found: Declaration) -> list[Edit]:
    marker = next((token for token in found.head if token.text in ("__global__", "__device__")), None)
    if marker is None:
        raise Unsure("the host names a device function that is declared through a macro")
    return [Edit(marker.start, marker.end, _MUST_LINK), *_without(found, _INLINE), *_without_body(found)]


def _without(found: Declaration, specifiers: set[str]) -> list[Edit]:
    return [removal([token]) for token in found.head if token.text in specifiers]


def _without_body(found: Declaration) -> list[Edit]:
    return [Edit(found.head[-1].end, found.tokens[-1].end, ";")] if found.has_body else []


def _reference_to_symbol(found: Declaration) -> Edit:
    """The runtime knows a device variable by the address of a stand-in, which is in nvcc's object."""
    name = _only_name(found)
    alias, getter = f"kernelsweep_type_{name}", f"kernelsweep_symbol_{name}()"
    kept = [token.text for token in found.head if token.text not in ("static", "__device__", "__constant__")]
    shape = " ".join(alias if text == name else text for text in kept)
    text = f"typedef {shape}; {_MUST_LINK} void* {getter}; static {alias}& {name} = *({alias}*){getter};"
    return Edit(found.tokens[0].start, found.tokens[-1].end, text)


def _only_name(found: Declaration) -> str:
    if len(found.names) != 1 or found.specifiers & {"constexpr", "extern", "template"}:
        raise Unsure("the host names a device variable that is declared in an unusual way")
    return min(found.names)
