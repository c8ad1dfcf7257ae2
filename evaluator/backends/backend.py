"""What the evaluator needs to know of a kernel language."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelsweep.conf.extras import install_command
from kernelsweep.conf.registry import Registry
from kernelsweep.evaluator.records.base import HarnessError

if TYPE_CHECKING:
    from kernelsweep.evaluator.records.settings import EvalSettings

_EXAMPLE_PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return a * b + 1


def get_inputs():
    return [torch.randn(64, 256), torch.randn(64, 256)]
"""


@dataclass(frozen=True)
class HeaderLibrary:
    """C++ headers, such as CUTLASS's. An extension that includes one gets their folders and flags."""

    language: str  # of an extension whose device code was compiled from them
    version: str  # builds are cached under it
    folders: Sequence[Path]
    cuda_flags: Sequence[str] = ()


class Backend:
    """A kernel language. Only `example` must be written.

    Every process that needs the backend makes its own instance, so import the language's packages inside
    the methods. Whatever a submission builds through torch's `load_inline` or `load` is compiled away from
    the device, cached and counted as its own, with no help from the backend.
    """

    #: "cuda" or "cpu".
    device_type: str = "cuda"
    #: Each module that must be importable, and the distribution that pip installs it from.
    packages: Mapping[str, str] = {}
    #: The short names that kernels import its modules under, such as "tl". For the `lookup_api` tool.
    aliases: Mapping[str, str] = {}
    #: For the built-in backends: kernelsweep's extra that installs them all.
    extra: str | None = None
    #: Whether nvcc must be installed.
    needs_nvcc: bool = False
    #: Whether submissions usually build a torch extension, so that its headers are worth precompiling.
    builds_extensions: bool = False
    #: Names of the exception classes that mean, even at a kernel's first call, that it does not compile.
    compile_errors: Sequence[str] = ()
    #: Whether kernels in languages that `accepts` refuses are rejected, or only noted.
    strict_language: bool = False

    def example(self, settings: "EvalSettings") -> str:
        """Markdown for the prompt: how to write a kernel, and one whole submission in a `python` block."""
        raise NotImplementedError(f"{type(self).__name__} must define example()")

    def known_good(self, settings: "EvalSettings") -> tuple[str, str]:
        """The sources of a problem and of a correct submission, to prove that a machine works.

        By default the submission is the example's, which must then compute `a * b + 1`.
        """
        return _EXAMPLE_PROBLEM, re.findall(r"```python\n(.*?)```", self.example(settings), re.DOTALL)[-1]

    def require(self) -> None:
        """Raises HarnessError, with the command that installs what is missing."""
        for module, distribution in self.packages.items():
            if not is_installed(module):
                command = install_command(self.extra) if self.extra else f"pip install {distribution}"
                raise HarnessError(f"{distribution} is not installed. Install it with `{command}`.")

    def version(self) -> str | None:
        """The version of the language's compiler. Every verdict records it."""
        installed = importlib.metadata.distributions
        found = (f"{name} {each.version}" for name in self.packages.values() for each in installed(name=name))
        return ", ".join(dict.fromkeys(found)) or None

    def header_libraries(self, arch: str | None) -> Sequence[HeaderLibrary]:
        """The libraries that a CUDA extension may include. `arch` is as for `prepare`."""
        return ()

    def prepare(self, cache: Path, arch: str | None) -> None:
        """Runs in each confined process before the submission is imported: first in the builder's, which
        sees no GPU, then in each runner. Set the compiler's target here, and start watching what it compiles.

        `arch` is the card's compute capability, such as "9.0". Files left in `cache` are given back to later
        processes of the same submission on this node, and to no other submission's.
        """

    def compiled_kernels(self) -> Mapping[str, bool]:
        """Runs after the import and after a traced call. Each kernel that this process has defined or
        compiled, and whether the submission wrote it.

        Take them from the compiler, never from the submission's text. A key is the kernel's name in the
        trace, and may end in `*`. On a CPU, it is the name of a `torch.profiler.record_function` range that
        the language puts around each call of the kernel.
        """
        return {}

    def kernel_languages(self) -> Mapping[str, str]:
        """The language of each of `compiled_kernels`, by name. One that is left out is in this backend's."""
        return {}

    def accepts(self, languages: Collection[str]) -> bool:
        """Whether a submission is in this language, given those of its own kernels that ran."""
        return True

    def compile_error(self, error: BaseException) -> str | None:
        """The compiler's message, if this exception means that a kernel does not compile."""
        named = any(kind.__name__ in self.compile_errors for kind in type(error).__mro__)
        return str(error) if named else None


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # the package above it is missing too
        return False


BACKENDS = Registry("backends", Backend)
