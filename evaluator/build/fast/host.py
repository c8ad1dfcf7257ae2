"""Compiles host code with g++ and precompiled headers, and links."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.build.fast.flags import HostFlags
from kernelsweep.evaluator.build.fast.lean_header import LEAN_HEADER, LEFT_OUT, lean_versions
from kernelsweep.evaluator.build.fast.precompiled import keep_header
from kernelsweep.evaluator.build.fast.tokens import tokenize
from kernelsweep.evaluator.build.pool import (
    OWN_HEADERS,
    SETUP,
    BuildContext,
    CompileFailed,
    CompilerOverLimit,
    Fallback,
    read_output,
    write_files,
)
from kernelsweep.evaluator.build.toolchain import Toolchain
from kernelsweep.evaluator.isolation.policy import Exit

WHOLE_HEADER = "kernelsweep_extension.h"
TYPES_HEADER = "kernelsweep_types.h"
_BINDING = "kernelsweep_binding.cpp"
_DEPENDS_ON_MACROS = re.compile(
    r"^\s*#\s*(el)?if\w*\b.*\b_(_[A-Z]|OPENMP|REENTRANT)|\b_OPENMP\b", re.MULTILINE
)
_BROKEN_COMPILER = re.compile(r"internal compiler error|\bPCH\b|\.gch\b|precompiled header")
_TORCH_LIBRARY = re.compile(r"-l(c10|torch)(_cpu|_cuda|_python)?")
_MAX_ERRORS = 10
_SLOTS_TO_SPARE = 2
_END_MARK = "kernelsweep: end of file"
_ENDING = '\n\n#line 1 "<end>"\nnamespace {}\n' + f'static_assert(false, "{_END_MARK}");\n' * (
    _MAX_ERRORS + 1
)
# Collecting garbage takes a tenth of a short compile, and saves little memory.
_NO_COLLECTION = ("--param", "ggc-min-heapsize=1500000")


@dataclass(frozen=True)
class HostCompiler:
    """`stock` is torch's flags for plain C++. CUDA only adds folders, so it uses the same headers."""

    context: BuildContext
    tools: Toolchain
    stock: list[str]

    def first_errors(self, text: str, header: str, flags: HostFlags, extra: Sequence[str]) -> str | None:
        """Parses `text` against the header that the stock build uses, and returns its errors, if any.

        That takes a tenth of a second, because it stops before the header's templates are instantiated:
        failing assertions at the end use up the compiler's allowance of errors.
        """
        options = [*flags.language, *flags.defines, *flags.neutral, *extra]
        passed = self._key("parsed", re.sub(r"\n\s*\n", "\n\n", text), header, options)
        if self.context.cache.touch(passed):
            return None
        options += ["-fsyntax-only", f"-fmax-errors={_MAX_ERRORS}"]
        ended, _ = self._compile("parse", text + _ENDING, header, list(flags.language), options)
        errors = [line for line in ended.output.splitlines() if re.match(r"\S.*\berror: ", line)]
        if not errors or _BROKEN_COMPILER.search(ended.output):
            raise Fallback("the parser gave no answer")
        if all(_END_MARK in line for line in errors):
            self.context.cache.put(passed, b"")
            return None
        if errors[0].startswith("<end>"):  # an unclosed brace swallowed our ending, so parse without it
            ended, _ = self._compile(
                "parse", text, header, list(flags.language), [*options, "-Wfatal-errors"]
            )
            if ended.ok:
                raise Fallback("the end of the file is unclear")
        # The parser ran without the flags that shape code, and those define macros.
        if flags.code and _DEPENDS_ON_MACROS.search(text):
            raise Fallback("an error that may depend on the flags")
        return "\n".join(line for line in ended.output.splitlines() if not line.startswith("<end>"))

    def compile(
        self, text: str, header: str, flags: HostFlags, extra: Sequence[str], is_whole_file: bool = False
    ) -> bytes:
        """For text that `first_errors` passed.

        `is_whole_file` says that the stock build compiles the same text, so that an error is a real one.
        """

        def make() -> bytes:
            if lean := self._compile_lean(text, flags, extra):
                return lean
            # Precompiling the whole header for each set of flags would take longer than it saves.
            fitting = list(flags.language) if flags.for_header == list(flags.language) else None
            ended, made = self._compile("host, whole header", text, header, fitting, [*flags.all, *extra])
            if made is not None:
                return made
            if is_whole_file and not _BROKEN_COMPILER.search(ended.output):
                raise CompileFailed(ended.output)
            raise Fallback("the host code parses, but does not compile")

        key = self._key(
            "object", _text_digest(LEAN_HEADER), lean_versions(text), text, header, flags.all, extra
        )
        return self.context.cached(key, make)

    def compile_ahead(self, text: str, flags: HostFlags, extra: Sequence[str]) -> None:
        """Does `compile`'s work while `first_errors` runs, if a core is idle and the header exists."""
        has_header = self.context.cache.path(self._header_key(LEAN_HEADER, flags.for_header)).exists()
        if has_header and self.context.pool.slots.free >= _SLOTS_TO_SPARE:
            with contextlib.suppress(CompilerOverLimit):
                self._compile_lean(text, flags, extra)

    def binding(self) -> bytes:
        def make() -> bytes:
            text = (OWN_HEADERS / _BINDING).read_text()
            ended, made = self._compile(SETUP, text, WHOLE_HEADER, [], ["-ffunction-sections"])
            if made is None:
                raise Fallback(f"our bindings do not compile with this torch: {ended.output[:2000]}")
            return made

        return self.context.cached(self._key("binding", _text_digest(_BINDING)), make)

    def precompiled(self, header: str, flags: Sequence[str], verify: bool = False) -> Path:
        """A folder in which g++ finds the header precompiled. Should it not fit, g++ reads the text."""
        make = functools.partial(self._precompile, header, flags)
        return keep_header(self.context, self._header_key(header, flags), f"{header}.gch", make, verify)

    def link(self, objects: Sequence[bytes], flags: Sequence[str], tools: Toolchain) -> bytes:
        if any(b"_ZN11kernelsweep" in made for made in objects):
            # Last, because the first copy of an inline function wins and the submission's may be optimised.
            objects = [*objects, self.binding()]
        files = {f"{number}.o": made for number, made in enumerate(objects)}
        # Reading torch's libraries is most of a link, which only records their names. So empty ones stand in.
        ours = [flag for flag in flags if _TORCH_LIBRARY.fullmatch(flag)]
        stand_ins = {f"lib{flag[2:]}.so": self._empty_library() for flag in ours}
        named = ["-L.", "-Wl,--push-state,--no-as-needed", *ours, "-Wl,--pop-state"]
        argv = [
            self.tools.cxx,
            *files,
            *named,
            *(flag for flag in flags if flag not in ours),
            "-s",
            "-o",
            "out",
        ]
        _, library = self.run("link", argv, files | stand_ins, tools=tools)
        if library is None:
            raise Fallback("the parts do not link")
        return library

    def run(
        self,
        step: str,
        argv: Sequence[str],
        files: Mapping[str, str | bytes],
        readable: Sequence[Path] = (),
        tools: Toolchain | None = None,
    ) -> tuple[Exit, bytes | None]:
        """Runs a tool on `files`. Returns its file `out` too, if it succeeded."""
        with self.context.cache.scratch() as folder:
            write_files(folder, files)
            ended = self.context.run(step, argv, folder, (tools or self.tools).env, readable)
            return ended, read_output(folder / "out") if ended.ok else None

    def _compile_lean(self, text: str, flags: HostFlags, extra: Sequence[str]) -> bytes:
        """Empty if the text does not compile with the lean header."""

        def make() -> bytes:
            options = [*flags.all, *extra, "-Wfatal-errors"]
            for lean in lean_versions(text):
                if made := self._compile("host", lean, LEAN_HEADER, flags.for_header, options)[1]:
                    return made
            return b""

        key = self._key("lean object", _text_digest(LEAN_HEADER), lean_versions(text), flags.all, extra)
        return self.context.cached(key, make)

    def _header_key(self, header: str, flags: Sequence[str]) -> str:
        return self._key("sealed header", _text_digest(header), flags)

    def _empty_library(self) -> bytes:
        def make() -> bytes:
            argv = [self.tools.cxx, "-shared", "-nostdlib", "empty.cpp", "-o", "out"]
            if (made := self.run(SETUP, argv, {"empty.cpp": ""})[1]) is None:
                raise Fallback("an empty library does not link")
            return made

        return self.context.cached(self._key("empty library"), make)

    def _compile(
        self, step: str, text: str, header: str, header_flags: list[str] | None, options: Sequence[str]
    ) -> tuple[Exit, bytes | None]:
        def attempt(verify: bool) -> tuple[Exit, bytes | None]:
            found = [] if header_flags is None else [self.precompiled(header, header_flags, verify)]
            search = [f"-I{folder}" for folder in (*found, OWN_HEADERS)]
            argv = [self.tools.cxx, *self.stock, *options, *search, "-include", header, *_NO_COLLECTION]
            return self.run(step, [*argv, "-c", "unit.cpp", "-o", "out"], {"unit.cpp": text}, found)

        ended, made = attempt(verify=False)
        if not ended.ok and header_flags is not None and _BROKEN_COMPILER.search(ended.output):
            return attempt(verify=True)  # the header may be corrupt, though its timestamps are the same
        return ended, made

    def _precompile(self, header: str, flags: Sequence[str], made: Path) -> None:
        argv = [
            self.tools.cxx,
            *self.stock,
            *flags,
            "-I.",
            "-w",
            "-Wfatal-errors",  # a standard that torch refuses would otherwise cost a whole pass
            "-x",
            "c++-header",
            str(OWN_HEADERS / header),
        ]
        with self.context.cache.scratch() as folder:
            write_files(folder, dict.fromkeys(LEFT_OUT if header == LEAN_HEADER else (), ""))
            if not self.context.run(SETUP, [*argv, "-o", made.name], folder, self.tools.env).ok:
                raise Fallback(f"torch's headers do not compile with {' '.join(flags) or 'its own flags'}")
            (folder / made.name).rename(made)

    def _key(self, *parts: object) -> str:
        return digest(self.tools.fingerprint, self.stock, *parts)


def starts_with_header(text: str, names: str) -> bool:
    """Whether only includes come before `torch/NAME.h`, so that a precompiled one may be put first."""
    for token in tokenize(text):
        if not re.match(r"#\s*(include|line)\b", token.text):
            break
        if re.match(rf'#\s*include\s*[<"]torch/({names})\.h[>"]', token.text):
            return True
    return False


@functools.cache
def _text_digest(name: str) -> str:
    text = (OWN_HEADERS / name).read_text()
    return digest(text, [_text_digest(included) for included in re.findall(r'#include "(.*)"', text)])
