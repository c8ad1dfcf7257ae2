"""An ablation's factors and a problem's tags, as columns."""

import json

import pytest
from pytest import approx

from kernelsweep.analysis.api import analyze, read_episodes


def episode(problem, turns, temperature):
    return {
        "model": f"m[temperature={temperature}]",
        "variant": f"search[max_turns={turns},strategy.width=2]",
        "base_model": "m",
        "base_variant": "search",
        "factors": json.dumps({"max_turns": turns, "temperature": temperature, "strategy.width": 2}),
        "problem": problem,
        "status": "correct",
        "speedup": turns * (1.0 + temperature),
    }


@pytest.fixture
def grid(bare):
    swept = [episode(problem, turns, t) for problem in "pq" for turns in (10, 2) for t in (1, 0.5)]
    return bare([*swept, {"problem": "p", "status": "crashed", "max_turns": 5}])


def test_a_factor_groups_and_filters_as_a_number(grid):
    board = analyze(grid, by="max_turns")
    assert (board["max_turns"].to_pylist(), board["episodes"].to_pylist()) == ([2, 5, 10], [4, 1, 4])
    assert analyze(grid, by="temperature")["temperature"].to_pylist() == [0.5, 1, None]
    assert analyze(grid, by="variant")["variant"][0].as_py().startswith("search[max_turns=2,")
    chosen = read_episodes(grid, where=["temperature<1", "max_turns>=10", "strategy.width=2"])
    assert chosen["speedup"].to_pylist() == [15, 15]
    assert read_episodes(grid)["temperature"].to_pylist()[:2] == [1, 0.5]
    assert len(read_episodes(grid, where="variant=v,search[max_turns=2,strategy.width=2]")) == 5


@pytest.mark.parametrize("by", [None, "model", "variant"])
def test_a_comparison_pairs_episodes_that_differ_in_that_factor_alone(grid, by):
    pairs = analyze(grid, by=by, compare="max_turns", metrics="speedup_geomean").to_pylist()
    found = [(pair["temperature"], pair["a"], pair["b"], pair["ratio"]) for pair in pairs]
    assert found == [(0.5, 2, 10, approx(0.2)), (1, 2, 10, approx(0.2))]
    pairs = analyze(grid, by=by, compare="temperature", metrics="speedup_geomean").to_pylist()
    assert [(pair["max_turns"], pair["ratio"]) for pair in pairs] == [(2, approx(0.75)), (10, approx(0.75))]


def test_a_scripted_model_keeps_its_label_under_its_base_name(bare, cli):
    path = bare([episode("p", turns, 1) | {"scripted": True} for turns in (1, 2)])
    assert "m (scripted)" in cli("analyze", path, "--compare", "max_turns").out


def test_factors_of_mixed_kinds_become_text_and_bad_ones_are_named(bare):
    def table(*factors):
        return bare([{"problem": "p", "status": "crashed", "factors": each} for each in factors])

    mixed = table('{"k": 1}', '{"k": "auto"}', '{"k": [1, 2]}', '{"k": true}')
    assert read_episodes(mixed)["k"].to_pylist() == ["1", "auto", "[1, 2]", "true"]
    with pytest.raises(ValueError, match="should hold a JSON object"):
        analyze(table("[1]"))


@pytest.fixture
def tagged(bare):
    tags = {"p": ["conv", "fusion"], "q": ["fusion"], "r": []}
    rows = [{"problem": name, "tags": each, "status": "crashed"} for name, each in tags.items()]
    return bare([*rows, {"problem": "q", "tags": ["fusion"], "status": "correct"}])


def test_an_episode_counts_under_each_of_its_tags(tagged):
    board = analyze(tagged, by="tag").select(["tag", "episodes", "correctness"]).to_pylist()
    assert [tuple(row.values()) for row in board] == [("conv", 1, 0), ("fusion", 3, 1 / 3), (None, 1, 0)]
    failures = analyze(tagged, by="tag", show="failures").select(["tag", "episodes", "scored_episodes"])
    assert [tuple(row.values()) for row in failures.to_pylist()] == [
        ("conv", 1, 1),
        ("fusion", 2, 3),
        (None, 1, 1),
    ]
    assert read_episodes(tagged, where="tag=conv")["problem"].to_pylist() == ["p"]


@pytest.mark.usefixtures("no_figures")
def test_a_report_by_tag_lists_each_episode_once(tagged, cli, visit, tmp_path):
    cli("report", tagged, "--by", "tag", "-o", tmp_path / "site")
    page = visit(tmp_path / "site")
    assert "scored of 4 episodes" in page.inner_text(".tiles")
    page.get_by_role("link", name="fusion", exact=True).first.click()
    page.wait_for_load_state()
    assert page.inner_text("#count") == "3 of 4 episodes"
