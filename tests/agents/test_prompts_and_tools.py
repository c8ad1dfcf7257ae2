import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import kernelsweep
from kernelsweep.agents.code_blocks import find_module
from kernelsweep.agents.events import ToolResult
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.prompts_version import prompts_version, templates_digest
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.agents.tools import TOOLS, resolve_tools
from kernelsweep.agents.tools.basic import CHECK
from kernelsweep.agents.tools.static_check import advise
from kernelsweep.conf import registry
from kernelsweep.conf.identity import affecting
from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.records.audit import Finding
from kernelsweep.evaluator.records.profile import KernelProfile, Profile
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.workloads import Tolerance, Workload
from kernelsweep.sweep.config.schema import Variant
from tests.agents.episodes import AUDIT, GOOD, GPU, PROBLEM, MarkedEvaluator, code, fenced, play
from tests.agents.provider import call, playback, together

SUBMIT = call("submit_kernel", kernel_code=GOOD)


def task(**options):
    return play(playback([SUBMIT]), **options).last_said(0)


def offered(**options):
    return [
        tool["function"]["name"] for tool in play(playback([SUBMIT]), **options).requests[0].body["tools"]
    ]


def test_the_prompt_shows_the_problem_its_shapes_and_the_rules():
    text = task(prompt="Prefer {{ short }} code.")
    for part in (
        PROBLEM.source.strip(),
        "x: float32 [4, 8]",
        "atol=0.0001",
        "sign-flipped",
        "only calls PyTorch",
    ):
        assert part in text
    assert text.endswith("Prefer {{ short }} code.")
    assert "shapes vary" not in text
    assert "shapes vary" in task(audit=AUDIT.model_copy(update={"shapes_vary": True}))


def test_the_prompt_says_what_the_audit_found_that_a_kernel_must_know():
    found = {
        "written": ["cache"],
        "imported_source": "class Gate",
        "timed_inputs": "halved",
        "training": True,
        "findings": [Finding(name="several_answers", fatal=False, evidence="")],
    }
    plain, told = task(), task(audit=AUDIT.model_copy(update=found))
    parts = ("compared too: cache.", "```python\nclass Gate\n```", "on inputs halved.", "training mode")
    for part in (*parts, "choose as the reference does"):
        assert part in told and part not in plain


def test_the_prompt_follows_the_settings():
    settings = EvalSettings(backend="triton", precision="bf16", atol=0.5, require_custom_kernel=False)
    text = task(evaluator=MarkedEvaluator(settings, GPU))
    assert all(part in text for part in ("@triton.jit", "atol=0.5 and rtol=0.01", "compute capability 9.0"))
    assert "only calls PyTorch" not in text


def test_a_template_replaces_the_task_and_cannot_see_the_seed():
    evaluator = MarkedEvaluator(EvalSettings(backend="cpp", seed=4242))
    assert (
        task(prompt_template="{{ problem.name }} {{ settings.seed }}", evaluator=evaluator) == "7_double None"
    )
    assert task(prompt_template='Hello.\n{% include "task.md" %}').startswith("Hello.\n# Task")
    played = play(playback([SUBMIT]), prompt_template="{{ problem.__class__.__mro__ }}")
    assert (played.outcome.status, played.requests) == ("error", [])


def test_variants_pick_tools_by_set_and_by_name():
    assert offered() == ["get_gpu_specs", "compile_kernel", "run_correctness", "submit_kernel"]
    assert offered(tools=["static_check"]) == ["static_check", "submit_kernel"]
    assert offered(tools=["all"], evaluator=MarkedEvaluator(EvalSettings(), GPU)) == resolve_tools(
        list(TOOLS)
    )
    assert set(TOOLS) - set(offered(tools=["all"])) == {"disassemble_kernel", "sanitize_kernel"}


def test_each_tool_reaches_the_evaluator_with_its_options():
    calls = together(
        call("ert_roofline"),
        call("profile_kernel", kernel_code=GOOD),
        call("disassemble_kernel", format="PTX"),
        call("sanitize_kernel"),
        call("sanitize_kernel", tool="everything"),
    )
    played = play(playback([calls, SUBMIT]), tools=["all"], evaluator=MarkedEvaluator(EvalSettings(), GPU))
    assert played.evaluator.calls[:-1] == [
        ("roofline", "", {}),
        ("profile", GOOD, {}),
        ("disassemble", GOOD, {"format": "ptx"}),
        ("sanitize", GOOD, {"tool": "memcheck"}),
    ]
    outputs = [result.output for result in played.of(ToolResult)]
    assert outputs[3:5] == ["report of sanitize", "tool must be one of memcheck, racecheck."]


def test_a_profile_shows_the_change_since_the_last_one_after_a_resume_too():
    class Profiler(MarkedEvaluator):
        async def call(self, action, source="", options=None):
            kernel = KernelProfile(name="double", custom=True, time_us=90 if "slow" in source else 30)
            profile = Profile(source="torch", kernels=[kernel])
            return (await super().call(action, source, options)).model_copy(update={"profile": profile})

    replies = [call("profile_kernel", kernel_code=code("correct", pace)) for pace in ("slow", "fast")]
    options = {"tools": ["profiling"], "evaluator": Profiler(), "max_turns": 2}
    past = play(playback(replies), **options).events[:3]
    first, second = play(playback(replies), past=past, **options).of(ToolResult)
    assert "Since the last profile" not in first.output
    assert re.search(r"Since the last profile:\n- double: .*90.*30", second.output)


CARELESS = """\
import triton
@triton.jit
def kernel(x): ...
class ModelNew:
    def forward(self, x, y):
        x.relu_()
        y = y.clone()
        y += x.half().sum().item()
        return y
"""


def test_static_check_gives_advice_at_the_lines():
    advice = advise(CARELESS, EvalSettings(backend="triton"))
    expected = ["3: kernel is never", "6: this changes the input x", "8: half", "8: item"]
    assert len(advice) == len(expected)
    assert all(line.startswith(f"line {start}") for line, start in zip(advice, expected, strict=True))
    assert not any(
        "half" in line for line in advise(CARELESS, EvalSettings(backend="triton", precision="fp16"))
    )
    assert advise("x = (", EvalSettings(backend="cpp"))[0].startswith("line 1: syntax error")
    assert len(advise("x = 1", EvalSettings())) == 2


@pytest.mark.parametrize(
    "text",
    [
        f"```\n{GOOD}```",
        f"Try this: ```Python\r\n{GOOD}```\r\n",
        f"```python\nclass ModelNew: old\n```\n```cpp\nint x;\n```\n````py title=new\n{GOOD}````",
        "1. Code:\n" + "".join(f"   {line}\n" for line in f"```python\n{GOOD}```".splitlines()),
    ],
)
def test_code_blocks_are_found_as_models_write_them(text):
    assert find_module(text) == GOOD


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tools": ["profile"]}, "did you mean profil"),
        ({"max_turns": 0}, "max_turns must be a positive"),
        ({"max_episode_cost_usd": float("nan")}, "max_episode_cost_usd"),
        ({"submit": "first"}, "submit must be one of last, best"),
        ({"strategy": "bean"}, "did you mean beam"),
        ({"strategy": {"width": 4}}, "needs a name"),
        ({"strategy": {"name": "beam", "widht": 4}}, "no option 'widht'; it takes width, children"),
        ({"strategy": {"name": "beam", "width": 0}}, "width should be greater than 0, not 0"),
        ({"strategy": {"name": "evolve", "population": True}}, "population should be a valid integer"),
    ],
)
def test_bad_agent_settings_are_refused(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        AgentSettings(**settings)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"id": "scripted/clever"}, "scripted/careful"),
        ({"input_price": 1}, "together"),
        ({"params": {"stream": True}}, "cannot hold stream"),
        ({"api_base": "localhost:8000"}, "must be a URL"),
        ({"api_key_env": "sk-SECRET"}, "not the name of a variable"),
        ({"api_key_env": "gsk_SECRETa1b2c3d4e5f6g7h8i9"}, "not the name of a variable"),
        ({"params": {"api_key": "SECRET"}}, "cannot hold api_key"),
        ({"params": {"extra_headers": {"Authorization": "SECRET"}}}, "cannot hold Authorization"),
        ({"api_base": "http://me:SECRET@127.0.0.1/v1"}, "cannot hold a password"),
        ({"api_base": "http://127.0.0.1/v1?key=SECRET"}, "cannot hold a password"),
    ],
)
def test_bad_model_settings_are_refused_without_repeating_a_secret(settings, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        ModelSettings(**{"id": "openai/test", **settings})
    assert "SECRET" not in str(caught.value)


def test_identity_holds_only_what_affects_results():
    plain = affecting(ModelSettings(id="openai/test"))
    assert affecting(ModelSettings(id="openai/test", max_retries=1, api_key_env="OTHER")) == plain
    assert affecting(ModelSettings(id="openai/test", temperature=1)) != plain
    spelt_out = AgentSettings(tools=["run_correctness", "compile_kernel", "get_gpu_specs"])
    assert (
        affecting(spelt_out.spelt_out())
        == affecting(AgentSettings().spelt_out())
        != affecting(AgentSettings(prompt="Hurry.").spelt_out())
    )


def test_a_broken_tool_hurts_only_the_variant_that_names_it(monkeypatch):
    broken = [
        registry.Registration("absent", "no_such_module:TOOL", "stranger"),
        registry.Registration("misnamed", "kernelsweep.agents.tools.basic:CHECK", "stranger"),
    ]
    known = registry.registrations
    monkeypatch.setattr(
        registry, "registrations", lambda seam: known(seam) + (broken if seam == "tools" else [])
    )
    assert AgentSettings(tools=["profiling"]).offered_tools() == resolve_tools(["profiling"])
    assert {"absent", "misnamed"} < set(resolve_tools(["all"]))
    with pytest.raises(ValueError, match=r"'absent'.*stranger.*cannot be loaded"):
        AgentSettings(tools=["absent"])
    with pytest.raises(ValueError, match="calls itself 'run_correctness'"):
        AgentSettings(tools=["misnamed"])


def test_the_prompts_version_follows_the_tools_and_example_that_a_variant_gets(monkeypatch):
    def versions():
        variants = [Variant(), Variant(tools=["none"]), Variant(backend="cpp")]
        return [prompts_version(each, each.eval_settings()) for each in variants]

    def changed():
        return [now != was for now, was in zip(versions(), before, strict=True)]

    before = versions()
    assert prompts_version(AgentSettings(max_turns=3, prompt="Hurry."), EvalSettings(trials=1)) == before[0]
    with monkeypatch.context() as patch:
        patch.setitem(TOOLS._loaded, CHECK.name, replace(CHECK, description="Reworded."))
        assert changed() == [True, False, True]
    monkeypatch.setattr(type(BACKENDS["cpp"]), "example", lambda self, settings: "Reworded.")
    assert changed() == [False, False, True]


def test_a_change_to_any_template_that_a_model_can_read_changes_the_version(tmp_path):
    package = Path(kernelsweep.__file__).parent
    folders = [each for top in ("agents", "evaluator") for each in (package / top).rglob("templates")]
    for folder in folders:
        shutil.copytree(folder, tmp_path / folder.relative_to(package))
    digests = {templates_digest(package)}
    assert digests == {templates_digest.__wrapped__(tmp_path)}
    templates = [path for path in tmp_path.rglob("*.*") if path.parent.name != "scripted"]
    for path in templates:
        path.write_text(path.read_text() + "{% if false %}Never shown.{% endif %}")
        digests.add(templates_digest.__wrapped__(tmp_path))
    assert len(digests) == len(templates) + 1 > 8


def test_equal_searches_have_equal_identities():
    def spelt(**settings):
        return affecting(AgentSettings(**settings).spelt_out())

    assert spelt(strategy={"name": "Agent"}, submit="last", max_tool_calls=30) == spelt()
    assert spelt(strategy={"name": "beam", "width": 2}, submit="best") == spelt(strategy="beam")
    assert spelt(strategy={"name": "beam", "width": 3}) != spelt(strategy="beam") != spelt(submit="best")


def test_a_problem_with_its_own_entry_point_and_workloads_is_asked_for_in_its_own_terms():
    loose = {"*": Tolerance(atol=0.5, rtol=0.25)}
    workloads = (Workload(name="small", sizes={"n": 3}, tolerances=loose), Workload(name="odd", timed=False))
    facts = {"adapter": "...", "statement": "Write run(x).", "entry_points": ("run",), "workloads": workloads}
    evaluator = replace(MarkedEvaluator(), problem=PROBLEM.model_copy(update=facts))
    module = "def run(x):  # correct\n    pass\n"
    played = play(playback([fenced(GOOD), fenced(module)]), evaluator=evaluator, max_turns=2)
    assert (played.outcome.status, played.outcome.kernel_code) == ("correct", module)
    text = played.last_said(0)
    assert all(part in text for part in ("Write run(x).", "atol=0.5, rtol=0.25", "odd (checked, not timed)"))
    assert "ModelNew" not in text.partition("# Example")[0] + str(played.requests[0].body["tools"])
