"""Prompts and start kernels from files, through the config's loader."""

import pytest

from kernelsweep.agents import prompts
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.cli import main
from kernelsweep.sweep.config.compose import new_config, resumed_config
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.plan import make_plan
from kernelsweep.sweep.store.directory import RunDirectory, create_run
from tests.analysis.journals import TOO_FAST, Journals, correct, plan, played
from tests.sweep.harness import write_config


def configured(folder, files=(), **variant):
    for name, text in dict(files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return new_config(
        write_config(folder, variants={"v": {"backend": "cpp", **variant}}), [], lambda _: "cpu"
    )


def said(config):
    variant = config.variants["v"]
    started = prompts.opening(prompts.Task.sample(variant.eval_settings()), variant, True)
    return [message["content"] for message in started.messages]


def test_prompts_come_from_files_however_they_were_saved_and_are_frozen_in_the_run(tmp_path):
    files = {
        "system.md": '\ufeffBe brief, é.\r\n{% include "system.md" %}',
        "task.md": 'Costs ${HOME}.\n{% include "task.md" %}',
        "one.cu": "int a[1][1] = {{0}};\n",
        "two.md": "Second.",
    }
    keys = {
        "system_prompt_file": "system.md",
        "prompt_file": "task.md",
        "example_files": ["one.cu", "two.md"],
    }
    config = configured(tmp_path, files, **keys)
    system, task = said(config)
    assert system.startswith("Be brief, é.\nYou are an expert") and task.startswith("Costs ${HOME}.\n# Task")
    assert task.endswith("# Examples\n\nint a[1][1] = {{0}};\n\nSecond.")
    with create_run(tmp_path / "run", first := make_plan(config)):
        pass
    assert make_plan(configured(tmp_path, {"two.md": "Other."}, **keys)).episodes[0] != first.episodes[0]
    for name in files:
        (tmp_path / name).unlink()
    resumed = resumed_config(RunDirectory(tmp_path / "run").plan.config, None, None, [], lambda _: "cpu")
    assert said(resumed) == [system, task] and make_plan(resumed).episodes == first.episodes


@pytest.mark.parametrize(
    ("variant", "complaint"),
    [
        ({"prompt_template": "prompts/mine.md"}, "looks like a file; name it in prompt_file"),
        ({"prompt": "sweep.yaml"}, "looks like a file"),
        ({"prompt_template": "Write a kernel."}, "must show the problem"),
        ({"prompt_template": "{% if %}"}, "line 1"),
        ({"prompt_template": "{{ problme.source }}"}, "uses problme"),
        ({"prompt_template": "{{ problem.sauce }}"}, "problem has no sauce"),
        (
            {"prompt_template": "{{ problem.source }}{% if tools %}{% else %}\n{{ device.n }}{% endif %}"},
            "line 2",
        ),
        ({"prompt_template": "{{ problem.source.nothing }}"}, "cannot be rendered"),
        ({"prompt_template": '{{ problem.source }}{% include "mine.md" %}'}, "includes mine.md"),
        ({"prompt_template": "{{ problem.source }}", "examples": ["x"]}, "does not show the examples"),
        ({"system_prompt_file": "braces.md"}, r"system_prompt_file \(braces.md\), line 1.*raw"),
        ({"prompt_file": "absent.md"}, "prompt_file: cannot read .*absent.md"),
        ({"example_files": ["empty.md"]}, "empty.md is empty"),
        ({"prompt_file": "braces.md", "prompt_template": "{{ problem.source }}"}, "sets both"),
        ({"start_from": "."}, "holds no PROBLEM.py"),
        ({"start_backend": "cuda"}, "needs start_from"),
        ({"start_from": "braces.md", "start_backend": "cudda"}, "start_backend must be one of"),
    ],
)
def test_what_would_fail_later_is_refused_with_its_cause(tmp_path, variant, complaint):
    with pytest.raises(UsageError, match=f"variants.v.*{complaint}"):
        configured(tmp_path, {"braces.md": "int a[2] = {{0}, {1}};", "empty.md": "\n"}, **variant)


def test_a_dry_run_refuses_an_undefined_name_and_allows_a_guarded_one(tmp_path, capsys):
    configured(
        tmp_path, {"task.md": "{{ problem.source }} {{ audit.hint | default('') }}"}, prompt_file="task.md"
    )
    words = ["run", "--config", str(tmp_path / "sweep.yaml"), "--dry-run"]
    assert main(words) == 0
    (tmp_path / "task.md").write_text("{{ problem.source }} {{ audit.hint }}")
    assert main(words) == 2
    assert "audit has no hint" in capsys.readouterr().err


def start_of(config, name, level=1):
    return config.variants["v"].start_kernel(Problem(name=name, source="", level=level))


def test_a_start_kernel_is_one_file_or_a_file_for_each_problem(tmp_path):
    files = {"mine/1_swiglu.py": "a = 1\r\n", "mine/._1_swiglu.py": b"\0", "other/9_unknown.py": "b"}
    each = configured(tmp_path, files, start_from="mine", start_backend="triton")
    assert (start_of(each, "1_swiglu"), start_of(each, "3_softmax")) == (("a = 1\n", "triton"), None)
    assert start_of(configured(tmp_path, start_from="mine/1_swiglu.py"), "3_softmax") == ("a = 1\n", None)
    with pytest.raises(UsageError, match="none of the problems; it has 9_unknown"):
        make_plan(configured(tmp_path, start_from="other"))


def test_an_earlier_run_gives_each_problem_its_best_kernel_that_can_be_trusted(tmp_path):
    episodes = [
        ("p", "cpp", correct(2.0), "slow"),
        ("p", "cpp", correct(3.0), "fast"),
        ("p", "cpp", correct(40.0, TOO_FAST), "unreviewed"),
        ("p", "cuda", correct(9.0), "foreign"),
        ("q", "cuda", correct(1.0), "foreign"),
        ("r", "cpp", Verdict(status="incorrect"), "wrong"),
    ]
    journals = Journals()
    for number, (problem, backend, verdict, code) in enumerate(episodes):
        planned = plan(str(number), problem=problem, sample=number, settings=EvalSettings(backend=backend))
        journals.add(planned, played(verdict, code))
    journals.write(tmp_path / "earlier")
    config = configured(tmp_path, start_from="earlier")
    assert [start_of(config, name) for name in "pqr"] == [("fast", "cpp"), ("foreign", "cuda"), None]
    assert start_of(config, "p", level=2) is None
