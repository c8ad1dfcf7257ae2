"""KernelBench's recorded times of its references, which turn a run's own times into speedups."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from kernelsweep.agents.events import Imported
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.exchange.kernelbench_in import ForeignRun, read_table, validated
from kernelsweep.sweep.exchange.kernelbench_verdicts import microseconds

_EAGER_FILE, _COMPILED_FILE = "baseline_time_torch.json", "baseline_time_torch_compile_inductor_default.json"


class _Time(BaseModel):
    mean: float | None = None  # in milliseconds
    std: float | None = None
    num_trials: int | None = None
    hardware: str | None = None
    precision: str | None = None


_Times = dict[tuple[str, str], _Time]  # by KernelBench's names for the level and the problem's file


@dataclass(frozen=True)
class RecordedBaseline:
    note: str
    eager: _Times = field(default_factory=dict)
    compiled: _Times = field(default_factory=dict)

    def apply(self, event: Imported, problem: Problem) -> Imported:
        verdict = event.verdict
        if not verdict or not (own_us := verdict.kernel_time_mean_us):
            return event
        key = (f"level{problem.level}", f"{problem.name}.py")
        eager, compiled = (_on(verdict.device, times.get(key)) for times in (self.eager, self.compiled))
        eager_us, compiled_us = microseconds(eager.mean), microseconds(compiled.mean)
        figures = {
            "ref_time_mean_us": eager_us,
            "ref_time_std_us": microseconds(eager.std),
            "ref_time_count": eager.num_trials,
            "speedup": eager_us / own_us if eager_us else None,
            "speedup_vs_compile": compiled_us / own_us if compiled_us else None,
        }
        return event.model_copy(update={"verdict": verdict.model_copy(update=figures)})


def find_baseline(run: ForeignRun, precision: str, chosen: Path | None) -> RecordedBaseline:
    """Refuses one from another kind of GPU, since the speedup would then compare the two cards."""
    verdicts = (event.verdict for event in run.submissions.values())
    devices = {verdict.device for verdict in verdicts if verdict and verdict.kernel_time_mean_us}
    if not devices:
        return RecordedBaseline("")
    ours = " and ".join(sorted(device or "an unnamed GPU" for device in devices))
    if chosen:
        file = chosen.expanduser()
        file = file / _EAGER_FILE if file.is_dir() else file
        theirs = {time.hardware for time in _read(file).values()} - {None}
        if theirs and devices - {None} and not theirs & devices:
            named = " and ".join(sorted(map(str, theirs)))
            raise UsageError(f"--baseline was timed on {named}, and {run.folder.name} on {ours}")
        return _load(file)
    timing = run.folder.parent.parent / "results" / "timing"
    files = [*run.folder.glob(_EAGER_FILE), *sorted(timing.glob(f"*/{_EAGER_FILE}"))]
    fitting = [file for file in files if _fits(file, devices - {None}, precision)]
    if len(fitting) == 1:
        return _load(fitting[0])
    found = f"{len(fitting)} baselines" if fitting else "no baseline"
    return RecordedBaseline(
        f"No speedups: the checkout has {found} for {ours} in {precision}; see --baseline."
    )


def _fits(file: Path, devices: set[str | None], precision: str) -> bool:
    try:
        times = _read(file).values()
    except UsageError:  # a file that nobody asked for must not stop the import
        return False
    return any(time.hardware in devices and (time.precision or "fp32") == precision for time in times)


def _load(file: Path) -> RecordedBaseline:
    compiled = file.with_name(_COMPILED_FILE)
    beside = file.name == _EAGER_FILE and compiled.is_file()
    return RecordedBaseline(
        f"Reference times are from {file}.", _read(file), _read(compiled) if beside else {}
    )


def _read(file: Path) -> _Times:
    times = {}
    for level, problems in read_table(file, "levels to their problems' times").items():
        if not isinstance(problems, dict):
            raise UsageError(f"{file} must map levels to their problems' times")
        for name, entry in problems.items():
            times[level, name] = validated(_Time, entry or {}, f"{file}, {name}")
    return times


def _on(device: str | None, time: _Time | None) -> _Time:
    same = time and (None in (device, time.hardware) or device == time.hardware)
    return time if time and same else _Time()
