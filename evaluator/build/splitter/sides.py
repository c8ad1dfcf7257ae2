"""What the host's file and the device's file each keep of one declaration."""

from kernelsweep.evaluator.build.fast.tokens import Edit, removal, words_of
from kernelsweep.evaluator.build.pool import Fallback
from kernelsweep.evaluator.build.splitter.outline import Declaration

TORCH_NAMESPACES = {"torch", "at", "c10"}
_INLINE = {"inline", "__inline__", "__forceinline__"}
_REPEATABLE = {"const", "constexpr", "struct", "class", "union", "enum", "typedef", "using", "namespace"}
# A hidden symbol that the device's file does not define fails the link, and the stock build then takes over.
_MUST_LINK = '__attribute__((visibility("hidden")))'
# nvcc compiles every instance of a template kernel that the code names, even in a branch that is never taken.
# Only a definition that is kept makes g++ name the same ones. The device's then takes its place in the link,
# or else the link fails: a library cannot hold the distance to an undefined symbol.
_STAND_IN = '__attribute__((visibility("hidden"), used, noipa))'
_STAND_IN_BODY = ' { asm(".long kernelsweep_missing_instance - ."); }'


def for_host(found: Declaration) -> list[Edit]:
    if found.is_device_variable:
        return [] if "__shared__" in found.specifiers else [_reference_to_symbol(found)]
    if _is_defined_by_device_side(found):
        is_pattern = found.is_kernel and found.has_body and _is_template(found)
        body = _replaced(found, _STAND_IN, _STAND_IN_BODY) if is_pattern else _replaced(found)
        return [*body, *_without(found, {"static"})]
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
    """g++ also compiles a `__host__ __device__` function, but only if two objects may both define it."""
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
        edits += _replaced(member) if device_only else _members_for_host(member)
    return edits


def _is_template(found: Declaration) -> bool:
    return found.starts_with("template", "<") and not found.starts_with("template", "<", ">")


def _replaced(found: Declaration, attributes: str = _MUST_LINK, body: str = ";") -> list[Edit]:
    """A device function as the host sees it: by default, only declared."""
    marker = next((token for token in found.head if token.text in ("__global__", "__device__")), None)
    if marker is None:
        raise Fallback("the host names a device function that is declared through a macro")
    marked = Edit(marker.start, marker.end, attributes)
    return [marked, *_without(found, _INLINE), *_without_body(found, body)]


def _without(found: Declaration, specifiers: set[str]) -> list[Edit]:
    return [removal([token]) for token in found.head if token.text in specifiers]


def _without_body(found: Declaration, instead: str = ";") -> list[Edit]:
    return [Edit(found.head[-1].end, found.tokens[-1].end, instead)] if found.has_body else []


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
        raise Fallback("the host names a device variable that is declared in an unusual way")
    return min(found.names)
