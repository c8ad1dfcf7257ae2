"""Reads a built library: which kernels it holds, and which headers they were compiled from."""

import io
import os
from pathlib import Path

from elftools.dwarf.structs import DWARFStructs
from elftools.elf.elffile import ELFFile

_ELF_START = b"\x7fELF"
_LINE_TABLE_HEADER = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8).Dwarf_lineprog_header


def string_constants(library: bytes) -> list[str]:
    """Each kernel's symbol is the end of one, because the library registers it with the driver by name.

    The symbol tables cannot serve. They lack static kernels, and the host's symbol for a kernel that takes
    a device lambda is not the name that it runs under.
    """
    return _section(library, ".rodata").decode(errors="replace").split("\0")


def device_source_folders(library: bytes) -> set[Path]:
    """The folder of each file that gave instructions to a kernel. It needs -lineinfo and --no-compress."""
    cubins = [_ELF_START + rest for rest in _section(library, ".nv_fatbin").split(_ELF_START)[1:]]
    return {folder for cubin in cubins for folder in _folders_in(_section(cubin, ".debug_line"))}


def _section(binary: bytes, name: str) -> bytes:
    """Empty if it is missing or unreadable: a submission's linker flags can make the file anything."""
    try:
        section = ELFFile(io.BytesIO(binary)).get_section_by_name(name)
        # Any other kind is unpacked to whatever size its header claims.
        is_stored = section and section["sh_type"] == "SHT_PROGBITS" and not section.compressed
        return section.data() if section and is_stored else b""
    except Exception:  # pyelftools lets the errors of struct, io and its own parser through
        return b""


def _folders_in(line_tables: bytes) -> list[Path]:
    folders, stream = [], io.BytesIO(line_tables)
    while (start := stream.tell()) < len(line_tables):
        try:
            header = _LINE_TABLE_HEADER.parse_stream(stream)
        except Exception:  # as in `_section`
            break
        folders += [Path(os.fsdecode(folder)) for folder in header.include_directory or ()]
        stream.seek(start + 4 + header.unit_length)  # the length leaves out its own four bytes
    return folders
