"""KernelBench runs become a run directory, each submission a journal of one event."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelsweep.agents.events import Imported
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.problems.discovery import find_problems
from kernelsweep.problems.record import Problem
from kernelsweep.problems.selection import ProblemSelection, problem_id
from kernelsweep.sweep.config.schema import Config, Variant
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.exchange.kernelbench_in import PROBLEMS_FOLDER, ForeignRun, Place
from kernelsweep.sweep.plan import Episode, EpisodeMaker, Plan
from kernelsweep.sweep.store.directory import create_run

VARIANT = "imported"


def import_runs(
    runs: Sequence[ForeignRun], target: Path, variant: Variant, problems: Path | None, model: str | None
) -> None:
    """Everything is read and checked before anything is written."""
    names = [model or _text(run.folder.name) for run in runs]
    config = Config(
        models={name: ModelSettings(id=f"imported/{name}") for name in names},
        variants={VARIANT: variant},
        samples=1 + max(place.sample for run in runs for place in run.submissions),
    )
    maker = EpisodeMaker(config)
    journals: dict[Episode, Imported] = {}
    for run, name in zip(runs, names, strict=True):
        for place, problem in _match(run, problems or _problems_beside(run.folder), variant):
            episode, event = maker.make(name, problem, VARIANT, place.sample), run.submissions[place]
            if episode in journals:
                raise UsageError(
                    f"{journals[episode].origin} and {event.origin} are the same sample of the model {name}; "
                    "import them separately"
                )
            journals[episode] = event
    with create_run(target, Plan(config, list(journals))) as created:
        for episode, event in journals.items():
            created.journals.append(episode.episode_id, event)
        created.tables().repair()


def _problems_beside(folder: Path) -> Path:
    """Our exports carry their problems, and KernelBench's runs lie inside its checkout."""
    for place in (folder / PROBLEMS_FOLDER, folder.parent.parent / "KernelBench"):
        if place.is_dir():
            return place
    raise UsageError(f"{folder} is not inside a KernelBench checkout; name its problems with --problems")


def _match(run: ForeignRun, path: Path, variant: Variant) -> Iterator[tuple[Place, Problem]]:
    try:
        found = find_problems(ProblemSelection(paths=[str(path)]), variant.problem_set, variant.device_type)
    except ValueError as error:
        raise UsageError(f"--problems: {error}") from None
    numbered = defaultdict(list)
    for problem in found:
        numbered[problem.level, problem_id(problem.name)].append(problem)
    for place in run.submissions:
        matches = numbered[place.level, place.problem_id] or numbered[None, place.problem_id]
        if len(matches) != 1:
            held = " and ".join(problem.name for problem in matches) or "nothing"
            raise UsageError(
                f"{run.folder.name} has a submission for level {place.level}, problem {place.problem_id}, "
                f"where {path} has {held}; name the right problems with --problems"
            )
        yield place, matches[0].model_copy(update={"level": place.level})


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()
