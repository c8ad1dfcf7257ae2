"""What the built-in backends share."""

import hashlib
import linecache
import os
import re
import traceback
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import jinja2

from kernelsweep.evaluator.backends.backend import BACKENDS, Backend
from kernelsweep.evaluator.backends.jit_watch import JitWatch
from kernelsweep.evaluator.build.causes import crash_cause
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.records.settings import EvalSettings

_EXAMPLES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "examples"))
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def render_example(name: str, settings: EvalSettings) -> str:
    return _EXAMPLES.get_template(f"{name}.md").render(settings=settings, precision=settings.precision_spec)


class GpuBackend(Backend):
    """A built-in GPU language. Each watches the others' compilers too, to say what a submission used."""

    #: The name of its entry point and of its example, and its kernels' `language` in a verdict.
    name: str
    #: Other languages whose kernels may run beside one in this language.
    companions: Sequence[str] = ()
    #: Patterns for MODULE.FUNCTION. An exception that came through the compiler's code, and through none
    #: that launches a compiled kernel, is a compile error. The exception's type cannot tell, because
    #: compilers run a kernel as Python and let its ordinary exceptions through.
    compiler_code: str | None = None
    launcher_code: str | None = None

    strict_language = True

    def example(self, settings: EvalSettings) -> str:
        return render_example(self.name, settings)

    def watch(self, watch: JitWatch, cache: Path, arch: str | None) -> None:
        """This language's part of `prepare`. It must not import the language, which may not be installed."""

    def explain(self, error: BaseException, watch: JitWatch) -> str | None:
        """This language's part of `compile_error`."""
        if not self.compiler_code:
            return None
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        places = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames]
        if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
            places.append(error.obj.__name__)  # it names something that the language does not have
        launching = self.launcher_code and any(re.match(self.launcher_code, name) for name in places)
        if launching or not any(re.match(self.compiler_code, name) for name in places):
            return None
        return str(error)

    def prepare(self, cache: Path, arch: str | None) -> None:
        self._watch = JitWatch(Path.cwd())
        for language in gpu_languages():
            language.watch(self._watch, cache, arch)

    def compiled_kernels(self) -> Mapping[str, bool]:
        return self._watch.kernels()

    def kernel_languages(self) -> Mapping[str, str]:
        return self._watch.languages

    def accepts(self, languages: Collection[str]) -> bool:
        return self.name in languages and set(languages) <= {self.name, *self.companions}

    def compile_error(self, error: BaseException) -> str | None:
        # An earlier kernel's crash, or a full card, can surface inside a compiler and is no compile error.
        if not hasattr(self, "_watch") or crash_cause(error) != "raised an exception":
            return None
        for language in gpu_languages():
            if (message := language.explain(error, self._watch)) is not None:
                return _COLOUR.sub("", message).replace(f"{os.getcwd()}/", "").strip()
        return None


def gpu_languages() -> list[GpuBackend]:
    return [backend for name in BACKENDS.built_in if isinstance(backend := BACKENDS[name], GpuBackend)]


def exception_chain(error: BaseException) -> list[BaseException]:
    """The error, then its cause or context, then that one's, and so on."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain


def quote_line(path: str, number: int) -> str:
    """A line of the submission, in the form that a model sees in tracebacks."""
    return f"{Path(path).name}, line {number}\n    {linecache.getline(path, number).strip()[:200]}"


def nvcc_version() -> str:
    return f"nvcc {'.'.join(map(str, find_toolchain(with_cuda=True).cuda_version))}"


def keep_binary(cache: Path, binary: bytes) -> None:
    """Writes a cubin into the JIT cache, where the disassembler looks for it."""
    cache.mkdir(exist_ok=True)
    (cache / f"{hashlib.sha256(binary).hexdigest()[:16]}.cubin").write_bytes(binary)
