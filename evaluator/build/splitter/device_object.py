"""Compiles a file of device code to an object, in two halves that run side by side.

Most of nvcc's time on a small file goes to the host code that registers and launches the kernels. That does
not depend on their bodies, so it is compiled without them, and outlasts an edit. The instructions come from
nvcc's device pass on the whole file, and are put in place of the empty kernels'.
"""

import contextlib
import re
from dataclasses import dataclass

from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.build.fast.host import HostCompiler
from kernelsweep.evaluator.build.fast.tokens import Edit, apply_edits, compact
from kernelsweep.evaluator.build.pool import CompileFailed, Fallback, read_output, together, write_files
from kernelsweep.evaluator.build.splitter.outline import Outline
from kernelsweep.evaluator.build.toolchain import Toolchain

# These hide code from the device pass. Only nvcc's host pass finds its errors, and needs the bodies for that.
_LEAVES_CODE_OUT = re.compile(r"__CUDA_ARCH|\bif\s+constexpr\b|\]\s*\([^)]*\bauto\b")
_REGISTRATION = re.compile(rb"__cudaRegister\w+\(.*?\);")
_TEMPORARY = re.compile(rb"__T\d+")


@dataclass(frozen=True)
class DeviceCompiler:
    host: HostCompiler
    tools: Toolchain
    flags: list[str]

    def compile(self, text: str) -> bytes:
        """Raises CompileFailed with nvcc's output."""

        def make() -> bytes:
            with contextlib.suppress(Fallback):
                return self._from_halves(text)
            return self._nvcc("device", "-c", text)[1]

        return self.host.context.cached(self._key("object", text), make)

    def _from_halves(self, text: str) -> bytes:
        outline = Outline(text)
        kernels = [found for found in outline.declarations if found.is_kernel and found.has_body]
        instances = text.rpartition('"<instances>"')[2]
        templates = {name for each in kernels if "template" in each.specifiers for name in each.names}
        if _LEAVES_CODE_OUT.search(text) or not all(
            re.search(rf"\b{name}<", instances) for name in templates
        ):
            raise Fallback("code that only the host pass checks")
        edits = [Edit(found.head[-1].end, found.tokens[-1].end, " {}") for found in kernels]
        emptied = compact(apply_edits(text, edits, outline.directives))

        def launchers() -> tuple[bytes, bytes]:
            with contextlib.suppress(CompileFailed):  # the other half reports it, at the right lines
                return self._nvcc("launchers", "-c", emptied)
            return b"", b""

        (expected, empty), (found, fatbin) = together(
            launchers, lambda: self._nvcc("device", "-fatbin", text)
        )
        if not expected or expected != found:
            raise Fallback("launchers that register other kernels than the device code has")
        argv = ["objcopy", "--update-section", ".nv_fatbin=fatbin", "empty.o", "out"]
        if (joined := self.host.run("link", argv, {"empty.o": empty, "fatbin": fatbin})[1]) is None:
            raise Fallback("objcopy failed")
        return joined

    def _nvcc(self, step: str, phase: str, text: str) -> tuple[bytes, bytes]:
        """The kernels and variables that must be registered with the driver, and the output."""
        context = self.host.context

        def make() -> bytes:
            with context.cache.scratch() as folder:
                write_files(folder, {"device.cu": text})
                argv = [self.tools.nvcc, *self.flags, "--keep", phase, "device.cu", "-o", "out"]
                ended = context.run(step, argv, folder, self.tools.env)
                if not ended.ok or (made := read_output(folder / "out")) is None:
                    raise CompileFailed(ended.output)
                stubs = b"".join(read_output(path) or b"" for path in folder.glob("*.stub.c"))
            return b"".join(sorted(set(_REGISTRATION.findall(_TEMPORARY.sub(b"", stubs))))) + b"\n" + made

        registered, _, made = context.cached(self._key(phase, text), make).partition(b"\n")
        return registered, made

    def _key(self, kind: str, text: str) -> str:
        return digest("device", kind, self.tools.fingerprint, self.flags, text)
