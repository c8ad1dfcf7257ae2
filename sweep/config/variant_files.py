"""Reads the files that a variant names into its settings, so that a run holds their text."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelsweep.agents.settings import EVERY_PROBLEM, start_key
from kernelsweep.conf.validation import choice
from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.problems.record import Problem, file_name_text
from kernelsweep.problems.source import read_source
from kernelsweep.sweep.config.schema import Variant
from kernelsweep.sweep.errors import UsageError

# Each key that names files, and the setting that gets their text.
FILE_KEYS = {
    "prompt_file": "prompt_template",
    "system_prompt_file": "system_template",
    "example_files": "examples",
    "start_from": "start_kernels",
}
_PROMPT_SUFFIXES = (".md", ".txt", ".j2", ".jinja", ".jinja2")

_StartKernels = dict[str, dict[str, str]]


def read_variant_files(name: str, variant: Variant, folder: Path, stored: Variant | None = None) -> Variant:
    """Also refuses templates that would not render. Relative paths start at `folder`.

    `stored` is the variant as a run that is being resumed has it. Raises UsageError.
    """
    changes: dict[str, Any] = {}
    for key, setting in FILE_KEYS.items():
        if not getattr(variant, key):
            continue
        if getattr(variant, setting) and getattr(variant, setting) != getattr(stored, setting, None):
            raise UsageError(f"variants.{name} sets both {key} and {setting}; keep one")
        try:
            changes |= {setting: _read(key, variant, folder), key: [] if key == "example_files" else None}
        except ValueError as error:
            raise UsageError(f"variants.{name}.{key}: {error}") from None
    if variant.start_backend and not variant.start_from:
        raise UsageError(f"variants.{name}.start_backend needs start_from")
    read = dataclasses.replace(variant, **changes, start_backend=None)
    if stored is None or _texts(read) != _texts(stored):  # what a run began with must go on opening
        try:
            _check_texts(read, variant, folder)
        except ValueError as error:
            raise UsageError(f"variants.{name}.{error}") from None
    return read


def require_start_kernels(name: str, variant: Variant, problems: Sequence[Problem]) -> None:
    """A problem with no kernel starts from scratch. If that is all of them, the wrong place was named."""
    if variant.start_kernels and not any(map(variant.start_kernel, problems)):
        has = ", ".join(list(variant.start_kernels)[:3])
        raise UsageError(f"variants.{name}.start_from has a kernel for none of the problems; it has {has}")


def _read(key: str, variant: Variant, folder: Path) -> object:
    if key == "example_files":
        return [_text(folder / Path(file).expanduser()).strip() for file in variant.example_files]
    path = folder / Path(getattr(variant, key)).expanduser()
    return _start_kernels(path, variant) if key == "start_from" else _text(path)


def _text(path: Path) -> str:
    if not (text := read_source(path)).strip():
        raise ValueError(f"{path} is empty")
    return text


def _start_kernels(path: Path, variant: Variant) -> _StartKernels:
    backend = variant.start_backend
    if (path / "episodes.parquet").exists():
        if backend:
            raise ValueError("a run knows its kernels' backends; leave start_backend out")
        return _best_of_run(path, variant)
    files = {EVERY_PROBLEM: path}
    if path.is_dir():
        files = {file_name_text(file.stem): file for file in sorted(path.glob("[!.]*.py"))}
    if not files:
        raise ValueError(f"{path} is not a run directory, and holds no PROBLEM.py file")
    written_for = {"backend": choice("start_backend", backend, BACKENDS)} if backend else {}
    return {key: {"code": _text(file), **written_for} for key, file in files.items()}


def _best_of_run(path: Path, variant: Variant) -> _StartKernels:
    """Each problem's fastest correct kernel. The variant's own precision and backend come first."""
    from kernelsweep.analysis.api import read_episodes  # pyarrow is slow to import
    from kernelsweep.analysis.errors import AnalysisError

    def merit(row: dict[str, Any]) -> tuple[bool, bool, bool, float]:
        alike = (row["precision"] == variant.precision, row["backend"] == variant.backend)
        return (*alike, not row["flagged"] or row["review"] == "accept", row["speedup"] or 0.0)

    columns = ["problem", "level", "outcome", "flagged", "review", "speedup", "backend", "precision"]
    try:
        rows = read_episodes(path).select([*columns, "kernel_code"]).to_pylist()
    except AnalysisError as error:
        raise ValueError(str(error)) from None
    correct = [row for row in rows if row["outcome"] == "correct" and row["kernel_code"]]
    if not correct:
        raise ValueError(f"the run {path} has no correct kernel")
    correct.sort(key=merit)  # the best comes last, and so stays
    return {
        start_key(row["problem"], row["level"]): {"code": row["kernel_code"], "backend": row["backend"]}
        for row in correct
    }


def _texts(variant: Variant) -> tuple[object, ...]:
    return variant.prompt, variant.prompt_template, variant.system_template, variant.examples


def _check_texts(read: Variant, given: Variant, folder: Path) -> None:
    texts = {
        "prompt": "prompt_file",
        "prompt_template": "prompt_file",
        "system_template": "system_prompt_file",
    }
    for setting, key in texts.items():
        if _is_path(text := (getattr(given, setting) or "").strip(), folder):
            raise ValueError(f"{setting} takes text, and {text} looks like a file; name it in {key}")
    if read.prompt_template is None and read.system_template is None:
        return
    from kernelsweep.agents.prompts import check_templates  # jinja2 is slow to import

    task = f"prompt_file ({given.prompt_file})" if given.prompt_file else "prompt_template"
    system = (
        f"system_prompt_file ({given.system_prompt_file})" if given.system_prompt_file else "system_template"
    )
    check_templates(read, read.eval_settings(), (task, system))


def _is_path(text: str, folder: Path) -> bool:
    if len(text.split()) == 1 and text.lower().endswith(_PROMPT_SUFFIXES):
        return True
    return os.path.isfile(folder / text)  # unlike Path's, it takes a text of any length
