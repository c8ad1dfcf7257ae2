"""robust-kbench's tasks: a folder with `func_forward.py`, perhaps `func_backward.py`, and their configs."""

import itertools
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, JsonValue, model_validator

from kernelsweep.problems.formats.files import adapter_source, parse_python, read_json, require_names, walk
from kernelsweep.problems.formats.format import ProblemFormat
from kernelsweep.problems.formats.kernelbench import level_of
from kernelsweep.problems.record import Problem
from kernelsweep.problems.source import read_source
from kernelsweep.problems.workloads import ANY_DTYPE, Tolerance, Workload, names_for

_FORWARD, _BACKWARD = "func_forward.py", "func_backward.py"
_TOLERANCE = 1e-5
_STATEMENTS = {
    "forward": "Write `forward`, a faster replacement for `forward_fn` below, with the same arguments. "
    "`Model` calls it as `fn`.",
    "backward": "Write `backward`, which `AutogradFunction.backward` below calls as `backward_fn`. Every "
    "input's and parameter's gradient must be the one that autograd gives for `forward_fn`. The forward pass "
    "stays PyTorch's, and only the backward pass is timed.",
}

_Settings = list[dict[str, JsonValue]]


class _Configs(BaseModel):
    single_input_configs: _Settings = []
    single_init_configs: _Settings = []
    single_shared_configs: _Settings = []
    multi_input_configs: _Settings = []
    multi_init_configs: _Settings = []
    multi_shared_configs: _Settings = []

    @model_validator(mode="after")
    def _has_inputs(self) -> Self:
        if not (self.single_input_configs or self.multi_input_configs):
            raise ValueError("it needs single_input_configs or multi_input_configs")
        return self


class RobustKbench(ProblemFormat):
    """A task's forward problem is found at its folder, and its backward problem at `func_backward.py`."""

    def find(self, path: Path, problem_set: str) -> list[Path]:
        if not path.is_dir():
            named = {_FORWARD: _FORWARD, "config_forward.json": _FORWARD}
            named |= {_BACKWARD: _BACKWARD, "config_backward.json": _BACKWARD}
            function = path.with_name(named.get(path.name, path.name))
            return [_location(function)] if path.name in named and function.is_file() else []
        # The backward one comes first, since nothing inside a problem's folder is taken after it.
        files = (
            folder / name for folder, names in walk(path) for name in (_BACKWARD, _FORWARD) if name in names
        )
        return list(map(_location, files))

    def read(self, location: Path, device_type: str, problem_set: str) -> Problem:
        folder, direction = (location, "forward") if location.is_dir() else (location.parent, "backward")
        path = folder / f"func_{direction}.py"
        source = read_source(path)
        needed = ["Model", "get_inputs", *(["AutogradFunction"] if direction == "backward" else [])]
        require_names(parse_python(source, path), path, *needed)
        config = folder / f"config_{direction}.json"
        if not config.exists() and (folder / "configs.json").exists():
            config = folder / "configs.json"
        return Problem(
            name=folder.name if direction == "forward" else f"{folder.name}_backward",
            source=source,
            level=level_of(folder),
            tags=(direction,),
            workloads=_workloads(read_json(_Configs, config)),
            entry_points=(direction,),
            statement=_STATEMENTS[direction],
            adapter=adapter_source("robust_kbench"),
            spec={"direction": direction, "tolerance": _TOLERANCE},
            keeps_dtypes=True,
            passes=("backward",) if direction == "backward" else (),
        )


def _location(function: Path) -> Path:
    return function.parent if function.name == _FORWARD else function


def _workloads(configs: _Configs) -> tuple[Workload, ...]:
    """The `single` config, then each combination of the `multi` configs, unless those set nothing."""
    single = (configs.single_init_configs, configs.single_input_configs, configs.single_shared_configs)
    many = (configs.multi_init_configs, configs.multi_input_configs, configs.multi_shared_configs)
    combinations = list(itertools.product(*(each or [{}] for each in single))) if single[1] else []
    more = itertools.product(*(own or other or [{}] for own, other in zip(many, single, strict=True)))
    combinations += [each for each in more if any(each) or not combinations]
    cases: list[dict[str, Any]] = []
    for init, inputs, shared in combinations:
        if (case := {"init": init | shared, "inputs": inputs | shared}) not in cases:
            cases.append(case)
    sizes = [case["inputs"] | case["init"] for case in cases]
    tolerances = {ANY_DTYPE: Tolerance(atol=_TOLERANCE, rtol=_TOLERANCE)}
    return tuple(
        Workload(name=name, sizes=size, details=case, tolerances=tolerances)
        for name, size, case in zip(names_for(sizes), sizes, cases, strict=True)
    )
