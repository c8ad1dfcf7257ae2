import pytest

from kernelsweep.sweep.config.compose import config_file, new_config
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.plan import make_plan
from tests.sweep.harness import SMALL_PROBLEM

SMALL = """\
models:
  local: {id: openai/my-model, api_base: "http://127.0.0.1:8000/v1", api_key_env: MY_KEY}
problems:
  paths: [my_problems/]          # files, folders, or a checkout
variants:
  agentic: {backend: cpp, precision: fp32, max_turns: 10}
samples: 3
"""


def compose(*words, file=None, device="cpu"):
    return new_config(config_file(str(file)) if file else None, words, lambda _: device)


@pytest.fixture
def small(tmp_path):
    folder = tmp_path / "mes expériences (2)"
    (folder / "my_problems").mkdir(parents=True)
    (folder / "my_problems" / "1_square.py").write_text(SMALL_PROBLEM.format(number=1))
    (folder / "my sweep.yml").write_text(SMALL)
    return folder / "my sweep.yml"


def ids(config):
    return [episode.episode_id for episode in make_plan(config).episodes]


def test_a_small_file_replaces_the_defaults_and_its_paths_are_relative_to_it(small):
    config = compose(file=small)
    cells = [(e.model, e.problem.name, e.variant, e.sample) for e in make_plan(config).episodes]
    assert cells == [("local", "1_square", "agentic", sample) for sample in range(3)]
    assert config.variants["agentic"].compile_baseline


@pytest.mark.parametrize(("device", "backend"), [("cpu", "cpp"), ("cuda", "cuda")])
def test_the_embedded_default_follows_the_machine(device, backend):
    config = compose(device=device)
    assert [model.id for model in config.models.values()] == [
        f"scripted/{name}" for name in ("careful", "repairing", "cheating")
    ]
    assert [(v.backend, v.compile_baseline) for v in config.variants.values()] == [(backend, False)]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("fp32", "FP32").replace("cpp", "CPP").replace(": 3", ': "3"').encode(),
        lambda text: text.replace("[my_problems/]", "my_problems").encode(),
    ],
)
def test_a_config_as_people_save_it_plans_the_same_episodes(small, saved):
    clean = ids(compose(file=small))
    small.write_bytes(saved(SMALL))
    assert ids(compose(file=small)) == clean


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (SMALL.encode("utf-16"), "is not UTF-8 text"),
        (SMALL.replace("samples: ", "samples:\u00a0").encode(), "line 7 has a no-break space"),
        (SMALL.replace("\n  ", "\n\u00a0\u00a0").encode(), "line 2 has a no-break space"),
        (SMALL.replace("\n  ", "\n\t").encode(), "line 2 has a tab"),
    ],
)
def test_a_config_that_yaml_cannot_read_is_refused_with_the_cause(small, saved, said):
    small.write_bytes(saved)
    with pytest.raises(UsageError, match=rf"my sweep\.yml,? {said}"):
        compose(file=small)


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("sampels=2", "unknown key sampels. Did you mean samples?"),
        ("cluster.gpu_mod=pinned", "Did you mean cluster.gpu_mode?"),
        ("variants.original.max_turn=2", "Did you mean variants.original.max_turns?"),
        ("models.careful.temprature=1", "Did you mean models.careful.temperature?"),
        ("evaluator.trails=1", "Did you mean evaluator.trials?"),
        ("max_turns=2", "Did you mean variants.NAME.max_turns?"),
        ("variants=[popcron]", "Did you mean popcorn?"),
        ("models=[carefull]", "Did you mean careful?"),
        ("samples=many", "samples should be a valid integer, not 'many'"),
        ("samples=true", "samples cannot be true"),
        ("variants.original.tools=[true]", "variants.original.tools cannot be true"),
        ("budget=3", "budget must hold keys and values"),
        ("problems.levels=[one]", "problems.levels should be a valid integer, not 'one'"),
        ("track.wandb.mode=x", "track.wandb.mode must be one of"),
        ("samples=0", "samples must be a positive number"),
        ("variants.original.precision=fp8", "variants.original.precision must be one of"),
        ("budget.max_cost_usd=-1", "budget.max_cost_usd must be a positive number"),
        ("models=[]", "models is empty"),
        ("problems.paths=[]", "problems.paths is empty"),
        ("problems.paths=[nowhere]", "no file or folder"),
        ("samples=1000000000", "the limit is 1,000,000"),
        ("cluster=[", "check its brackets"),
        ("sweep.yaml", "write --config FILE"),
    ],
)
def test_a_mistake_is_named(word, said):
    with pytest.raises(UsageError) as refusal:
        make_plan(compose(word))
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("samples: 1\nsamples: 2\n", "duplicate key"),
        ("models: {a: [\n", "is not valid YAML"),
        ("- samples\n", "must hold keys and values"),
        ("", "must hold keys and values"),
        ("models:\n", "models is empty"),
        ("defaults: [{models: nobody}]\n", "nobody"),
        ("samples: ${nothing}\n", "samples: Interpolation key 'nothing' not found"),
        ("models: {a: {id: openai/a, api_key: sk-a-secret}}\n", "Did you mean models.a.api_key_env?"),
    ],
)
def test_a_mistake_in_a_file_is_named(small, text, said):
    small.write_text(text)
    with pytest.raises(UsageError) as refusal:
        compose(file=small)
    assert said in str(refusal.value) and "sk-a-secret" not in str(refusal.value)


def test_any_litellm_id_works_with_no_file():
    config = compose("models=[openai/gpt-4.1,claude]", "models.openai/gpt-4.1.temperature=0.5")
    assert list(config.models) == ["openai/gpt-4.1", "claude"]
    assert config.models["openai/gpt-4.1"].temperature == 0.5
    assert config.variants["original"].compile_baseline
    assert list(compose("models.mine.id=openai/x").models) == ["mine"]
    assert len(compose("+models.mine={id:openai/x}").models) == 4
    assert len(compose("models.careful.max_concurrency=1").models) == 3
    assert compose("models.local.api_base=http://127.0.0.1:9/v1").models["local"].id == "openai/local"


def test_the_users_groups_win_over_packaged_ones(tmp_path):
    (tmp_path / "variants").mkdir()
    (tmp_path / "variants" / "popcorn.yaml").write_text("\ufeffpopcorn: {max_turns: 3}\r\n")
    (tmp_path / "config.yaml").write_text("defaults:\n  - variants: [popcorn, single_turn]\n")
    for config in (compose(file=tmp_path), compose("variants=[popcorn,single_turn]", file=tmp_path)):
        assert {name: v.max_turns for name, v in config.variants.items()} == {"popcorn": 3, "single_turn": 1}


def test_an_experiment_may_use_hydras_override(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults:\n  - override /models: [gpt]\n  - override /problems: builtin\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    config = compose("experiment=mine", file=tmp_path)
    assert (list(config.models), config.problems.suite) == (["gpt"], "all")


def test_an_experiment_may_override_one_choice_and_make_another(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults:\n  - /cluster: ray\n  - override /models: [gpt]\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    (tmp_path / "config.yaml").write_text("defaults:\n  - models: [claude]\n  - experiment: mine\n")
    config = compose(file=tmp_path)
    assert (list(config.models), config.cluster.address) == (["gpt"], "auto")


def test_a_mapping_merges_into_the_one_below_and_an_empty_section_is_its_defaults(small):
    small.write_text(SMALL.replace("MY_KEY}", "MY_KEY, params: {extra_body: {a: 1}}}") + "budget:\n")
    config = compose("models.local={params:{extra_body:{b:2}}}", file=small)
    assert config.models["local"].params == {"extra_body": {"a": 1, "b": 2}}
    assert config.budget.max_cost_usd is None


def test_every_preset_is_valid():
    models = "models=[claude,gpt,gemini,deepseek,grok,local]"
    config = compose(models, "variants=[popcorn,original,single_turn,triton,profiling]", "cluster=ray")
    assert len(config.models) == 6 and config.variants["popcorn"].problem_set == "popcorn"
    assert (config.variants["triton"].backend, config.cluster.address) == ("triton", "auto")
    assert compose("experiment=shapes", "samples=2").samples == 2


def test_evaluator_settings_reach_every_variant(small):
    small.write_text(SMALL.replace("variants:\n", "evaluator: {precision: bf16}\nvariants:\n  plain:\n"))
    assert [v.precision for v in compose(file=small).variants.values()] == ["bf16", "fp32"]
    config = compose("variants.plain.precision=fp32", "evaluator.precision=fp16", file=small)
    assert [v.precision for v in config.variants.values()] == ["fp32", "fp16"]


def test_paths_on_the_command_line_are_relative_to_the_shell(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = compose("run_dir=résultats (1), 007", f"problems.paths=[{small.parent.name}]", file=small)
    assert config.run_dir == str(tmp_path / "résultats (1), 007")
    assert len(ids(config)) == 3


def test_an_id_hashes_what_affects_the_result_and_nothing_else(small):
    before = ids(compose(file=small))
    harmless = ["cluster.concurrency=3", "models.local.max_retries=1", "models.local.api_key_env=OTHER"]
    assert ids(compose(*harmless, "budget.max_tokens=5", file=small)) == before
    assert ids(compose("samples=4", file=small))[:3] == before
    for word in ("models.local.temperature=1", "variants.agentic.prompt=Be brief", "evaluator.trials=2"):
        assert not set(ids(compose(word, file=small))) & set(before)
    (small.parent / "my_problems" / "1_square.py").write_text(SMALL_PROBLEM.format(number=2))
    assert not set(ids(compose(file=small))) & set(before)


def test_any_first_part_of_the_plan_is_balanced():
    models = [episode.model for episode in make_plan(compose("samples=2")).episodes]
    assert models == ["careful", "repairing", "cheating"] * 6
