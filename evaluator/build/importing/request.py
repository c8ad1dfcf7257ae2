"""One call to `load_inline` or `load`, as data that means the same on every machine."""

import re
from pathlib import PurePosixPath
from typing import Self

from pydantic import BaseModel, model_validator

from kernelsweep.evaluator.build.cache import digest

# The name under which a module is built when its own makes no difference to the code.
ANY_NAME = "kernelsweep_extension"
INCLUDED_NAME = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)', re.MULTILINE)


class ExtensionRequest(BaseModel):
    """It comes from a process that runs the submission, so its names are checked before files are written."""

    name: str
    files: dict[str, str]  # the sources, and the headers that the submission wrote
    sources: list[str]
    cflags: list[str] = []
    cuda_cflags: list[str] = []
    ldflags: list[str] = []
    include_paths: list[str] = []  # a relative one is a folder of `files`
    with_cuda: bool = False
    arch_list: str | None = None  # the submission's own TORCH_CUDA_ARCH_LIST

    @model_validator(mode="after")
    def _stays_in_its_folder(self) -> Self:
        self.model_dump_json()  # refuses text that is not valid Unicode
        folders = {str(parent) for name in self.files for parent in PurePosixPath(name).parents}
        for name in (*self.files, self.name):
            if not re.fullmatch(r"\w[\w .+-]{0,200}(/\w[\w .+-]{0,200}){0,8}", name) or name in folders:
                raise ValueError(f"{name!r} cannot be used as a file name")
        if "/" in self.name or not self.sources or not set(self.sources) <= set(self.files):
            raise ValueError("an extension needs a plain name and at least one source")
        return self

    @property
    def key(self) -> str:
        return digest(self.model_dump())


def is_cuda(file_name: str) -> bool:
    return file_name.endswith((".cu", ".cuh"))
