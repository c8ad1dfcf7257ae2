"""Gives an extension the header libraries that it includes, and tells whether its kernels use them."""

import os
import re
from collections.abc import Sequence

from kernelsweep.evaluator.backends.backend import HeaderLibrary
from kernelsweep.evaluator.build.capture import INCLUDED_NAME
from kernelsweep.evaluator.build.request import ExtensionRequest

# `language_of` reads the device code's line table, which nvcc would otherwise compress.
_UNCOMPRESSED = "--no-compress"


def included_libraries(request: ExtensionRequest, offered: Sequence[HeaderLibrary]) -> list[HeaderLibrary]:
    """An extension that includes none of them is built as if they were not installed."""
    names = {name.lstrip("/") for text in request.files.values() for name in INCLUDED_NAME.findall(text)}
    return [
        library
        for library in offered
        if any(os.path.isfile(folder / name) for folder in library.folders for name in names)
    ]


def with_libraries(request: ExtensionRequest, libraries: Sequence[HeaderLibrary]) -> ExtensionRequest:
    if not libraries:
        return request
    folders = [str(folder) for library in libraries for folder in library.folders]
    flags = [flag for library in libraries for flag in library.cuda_flags]
    return request.model_copy(
        update={
            "include_paths": [*request.include_paths, *folders],
            "cuda_cflags": [*request.cuda_cflags, *flags, _UNCOMPRESSED],
        }
    )


def language_of(built: bytes, libraries: Sequence[HeaderLibrary]) -> str | None:
    """The line table lists the folder of each file that gave instructions. To include one is not enough."""
    for library in libraries:
        if any(re.search(re.escape(bytes(folder)) + rb"(/\w+)*\0", built) for folder in library.folders):
            return library.language
    return None
