"""The model picks among the GPU languages that are installed. A verdict's `language` says what ran."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from kernelsweep.evaluator.backends.backend import HeaderLibrary, is_installed
from kernelsweep.evaluator.backends.built_in import GpuBackend, gpu_languages
from kernelsweep.evaluator.backends.thunderkittens import expose_driver
from kernelsweep.evaluator.build.toolchain import require_toolchain
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.settings import EvalSettings


class AnyLanguage(GpuBackend):
    name = "any"

    @property
    def packages(self) -> Mapping[str, str]:  # type: ignore[override]
        return {module: name for language in self._importable() for module, name in language.packages.items()}

    @property
    def aliases(self) -> Mapping[str, str]:  # type: ignore[override]
        return {
            alias: module for language in self._importable() for alias, module in language.aliases.items()
        }

    def example(self, settings: EvalSettings) -> str:
        languages = self.installed()
        names = ", ".join(language.name for language in languages)
        parts = (f"## {language.name}\n\n{language.example(settings)}" for language in languages)
        return "\n\n".join([f"Use whichever of these languages you like, or several: {names}.", *parts])

    def require(self) -> None:
        if not self.installed():
            raise HarnessError(
                "no GPU language is installed. Install one, such as with `pip install triton`."
            )

    def version(self) -> str:
        parts = [part for language in self.installed() for part in (language.version() or "").split(", ")]
        return ", ".join(sorted(set(parts) - {""}))

    def header_libraries(self, arch: str | None) -> Sequence[HeaderLibrary]:
        offered = (library for language in self.installed() for library in language.header_libraries(arch))
        return list({library.language: library for library in offered}.values())

    def prepare(self, cache: Path, arch: str | None) -> None:
        super().prepare(cache, arch)
        expose_driver()

    def accepts(self, languages: Collection[str]) -> bool:
        return True

    def _importable(self) -> list[GpuBackend]:
        """Languages whose packages are there. A runner uses this, since `installed` starts compilers."""
        others = (language for language in gpu_languages() if language is not self)
        return [language for language in others if all(map(is_installed, language.packages))]

    def installed(self) -> list[GpuBackend]:
        found = []
        for language in gpu_languages():
            if language is not self:
                with contextlib.suppress(HarnessError):
                    require_toolchain(language.name)
                    found.append(language)
        return found
