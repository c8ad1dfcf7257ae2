"""Command-line flags for how and where to judge."""

import argparse
import dataclasses
import typing
from collections.abc import Collection
from typing import Any

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.records.settings import PRECISIONS, EvalSettings


def add_settings_flags(parser: argparse.ArgumentParser, leave_out: Collection[str] = ()) -> None:
    parser.add_argument(
        "--backend", type=str.lower, choices=BACKENDS, help="cuda if there is a GPU, else cpp"
    )
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, default="fp32")
    group = parser.add_argument_group("evaluator settings", "docs/verdicts.md describes them")
    for field in dataclasses.fields(EvalSettings):
        flag, shown = "--" + field.name.replace("_", "-"), f"default: {field.default}"
        if field.name in ("backend", "precision", *leave_out):
            continue
        if field.type is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=shown)
        elif typing.get_origin(field.type) is list:
            group.add_argument(flag, type=words, action="extend", metavar="A,B")
        else:
            kind = (typing.get_args(field.type) or (field.type,))[0]
            group.add_argument(flag, type=kind, metavar="WORD" if kind is str else "N", help=shown)


def add_address_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        type=_address,
        metavar="HOST:PORT",
        help="of a Ray cluster, or auto; left out, this machine",
    )


def _address(text: str) -> str:
    from kernelsweep.sweep.config.schema import ClusterSettings

    try:
        ClusterSettings(address=text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(EvalSettings)}
    return {name: value for name, value in given.items() if value is not None}


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]
