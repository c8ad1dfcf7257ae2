"""Lays a build's extensions out where a runner's `load_inline` will look for them."""

from pathlib import Path

from kernelsweep.evaluator.records.build import Build, Extension


def stage_extensions(build: Build, folder: Path) -> None:
    """`folder` is the one that `import_submission` will be given."""
    for extension in build.extensions:
        stage_extension(extension, folder)


def stage_extension(extension: Extension, folder: Path) -> None:
    library = library_path(folder, extension.request_key)
    library.parent.mkdir(parents=True, exist_ok=True)
    if extension.library is None:
        error_path(folder, extension.request_key).write_text(extension.error or "", encoding="utf-8")
    else:
        library.write_bytes(extension.library)


def extensions_folder(folder: Path) -> Path:
    return folder / "extensions"


def library_path(folder: Path, request_key: str) -> Path:
    return extensions_folder(folder) / f"{request_key}.so"


def error_path(folder: Path, request_key: str) -> Path:
    return extensions_folder(folder) / f"{request_key}.error"
