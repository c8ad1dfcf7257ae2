"""Makes a request whose sources stand alone, as the fast build needs them."""

import os
import re
from pathlib import PurePosixPath

from kernelsweep.evaluator.build.capture import INCLUDED_NAME
from kernelsweep.evaluator.build.pool import Unsure
from kernelsweep.evaluator.build.request import ExtensionRequest

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]')
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b.*", re.MULTILINE)
_FOLDER_FLAG = re.compile(r"-I/[\w/+.-]+")
_DEEPEST = 8
_MOST_CHARS = 4 << 20


def flattened(request: ExtensionRequest) -> ExtensionRequest:
    """The submission's own headers are written out where they are included, and -I flags join the folders."""
    files = {name: _expand(request.files, name, set(), 0) for name in request.sources}
    folders = [folder for folder in request.include_paths if os.path.isabs(folder)]
    folders += [flag[2:] for flag in request.cuda_cflags if _FOLDER_FLAG.fullmatch(flag)]
    flags = [flag for flag in request.cuda_cflags if not _FOLDER_FLAG.fullmatch(flag)]
    return request.model_copy(update={"files": files, "include_paths": folders, "cuda_cflags": flags})


def uses_folders(text: str, folders: list[str]) -> bool:
    return any(
        os.path.isfile(f"{folder}/{name}") for folder in folders for name in INCLUDED_NAME.findall(text)
    )


def _expand(files: dict[str, str], name: str, once: set[str], depth: int) -> str:
    if depth > _DEEPEST:
        raise Unsure("headers that include each other")
    if depth and _ONCE.search(files[name]):
        once.add(name)
    lines, room = (_ONCE.sub("", files[name]) if depth else files[name]).split("\n"), _MOST_CHARS
    for at, line in enumerate(lines):
        if found := _INCLUDE.match(line):
            places = (os.path.normpath(PurePosixPath(name).parent / found[1]), os.path.normpath(found[1]))
            if (own := next((place for place in places if place in files), None)) in once:
                lines[at] = ""
            elif own:
                text = _expand(files, own, once, depth + 1)
                lines[at] = f'#line 1 "{own}"\n{text}\n#line {at + 2} "{name}"{line[found.end() :]}'
                if (room := room - len(text)) < 0:
                    raise Unsure("headers that are included too often")
    return "\n".join(lines)
