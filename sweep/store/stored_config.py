"""A config as a manifest holds it: in full, so that it means the same to a release with other defaults.

A setting that a later release adds takes its default. One that it removes is kept, and has no effect.
"""

import dataclasses
import functools
import operator
import typing
from collections.abc import Collection
from typing import Any

from kernelsweep.agents.strategy_options import STRATEGIES
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.sweep.config.schema import Config
from kernelsweep.sweep.plan import UnknownSettings


def spelt_out(config: Config) -> Config:
    return dataclasses.replace(
        config,
        models={name: model.spelt_out() for name, model in config.models.items()},
        variants={name: variant.spelt_out() for name, variant in config.variants.items()},
    )


def for_overriding(config: Config) -> Config:
    """The same settings, but `submit` follows the strategy again, in case an override names another."""
    variants = {
        name: dataclasses.replace(each, submit=None)
        if each.submit == each.configured_strategy.submit
        else each
        for name, each in config.variants.items()
    }
    return dataclasses.replace(config, variants=variants)


def take_out_unknown(config: dict[str, Any]) -> UnknownSettings:
    """Removes what this release has no setting for, and returns it. Raises PluginError."""
    unknown = _take_out_within(Config, config, ())
    unknown |= _take_out_within(EvalSettings, config.get("evaluator"), ("evaluator",))
    for name, variant in config["variants"].items():
        if isinstance(strategy := variant.get("strategy"), dict):
            options = type(STRATEGIES[strategy["name"]]).model_fields
            unknown |= _take_out(strategy, ["name", *options], ("variants", name, "strategy"))
    return unknown


def put_back_unknown(config: dict[str, Any], unknown: UnknownSettings) -> None:
    for place, settings in unknown.items():
        if place[2:] == ("strategy",):  # with no option left, it is only a name
            variant = config["variants"][place[1]]
            if isinstance(variant["strategy"], str):
                variant["strategy"] = {"name": variant["strategy"]}
        functools.reduce(operator.getitem, place, config).update(settings)


def _take_out_within(hint: Any, data: Any, place: tuple[str, ...]) -> UnknownSettings:
    """`hint` is the type that `data` is about to be validated as."""
    unknown: UnknownSettings = {}
    if not isinstance(data, dict):
        return unknown
    if dataclasses.is_dataclass(hint):
        inner = typing.get_type_hints(hint)
        unknown = _take_out(data, inner, place)
    elif typing.get_origin(hint) is dict:
        inner = dict.fromkeys(data, typing.get_args(hint)[1])
    else:
        kind = next(filter(dataclasses.is_dataclass, typing.get_args(hint)), None)  # as in `Kind | None`
        return _take_out_within(kind, data, place) if kind else unknown
    for name, value in data.items():
        unknown |= _take_out_within(inner[name], value, (*place, name))
    return unknown


def _take_out(data: dict[str, Any], known: Collection[str], place: tuple[str, ...]) -> UnknownSettings:
    taken = {name: data.pop(name) for name in list(data) if name not in known}
    return {place: taken} if taken else {}
