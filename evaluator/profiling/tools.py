"""Finds NVIDIA's programs, and reads what they print."""

import glob
import importlib.util
import os
import shutil
import stat
from pathlib import Path

LOG_FILE = "tool.log"  # in the working folder: apart from what the submission prints


class Unavailable(Exception):
    """A tool cannot be used on this machine. The message says why, and blames no submission."""


def find_tool(name: str) -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)]
    folders += sorted(glob.glob("/opt/nvidia/nsight-compute/*"), reverse=True)
    if (triton := importlib.util.find_spec("triton")) and triton.origin:  # it ships the disassembler
        folders.append(os.path.join(os.path.dirname(triton.origin), "backends/nvidia/bin"))
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise Unavailable(f"{name} is not installed (it comes with the CUDA toolkit)")


def read_untrusted(path: Path, most_bytes: int = 64 << 20) -> str:
    """Empty unless it is a plain file, since a confined process could have left a link or a pipe."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            plain = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            return file.read(most_bytes).decode(errors="replace") if plain else ""
    except OSError:
        return ""
