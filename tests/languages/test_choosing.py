"""Which languages are offered, and which a backend accepts. None of this needs a language's packages."""

import re

import pytest

from kernelsweep.conf.extras import install_command
from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.judge.evidence import Evidence
from kernelsweep.evaluator.judge.flags import raise_flags
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.settings import PRECISIONS, EvalSettings
from tests.languages import cases


@pytest.mark.parametrize(
    "backend, ran, flag",
    [
        ("tilelang", ["tilelang"], None),
        ("tilelang", ["triton"], ("wrong_language", "reject")),
        ("tilelang", ["tilelang", "cuda"], ("wrong_language", "reject")),
        ("gluon", ["triton"], ("wrong_language", "reject")),
        ("cutlass", ["cuda"], ("wrong_language", "reject")),
        ("cutlass", ["cutlass", "cuda"], None),
        ("cuda", ["cutlass"], None),
        ("cuda", ["triton"], ("other_language", "note")),
        ("triton", ["helion"], ("other_language", "note")),
        ("any", ["cute", "triton"], None),
    ],
)
def test_another_language_is_rejected_or_noted(backend, ran, flag):
    languages = {language: f"kernel_{number}" for number, language in enumerate(ran)}
    flags = raise_flags(Evidence(EvalSettings(backend=backend), 0, languages=languages))
    assert [(each.name, each.severity) for each in flags] == ([flag] if flag else [])
    assert all(f"{languages[ran[-1]]} is in {ran[-1]}" in each.evidence for each in flags)


@pytest.mark.parametrize("language", ["cutlass", "cute", "tilelang", "helion", "cutile"])
def test_a_missing_package_is_answered_with_its_extra(language, monkeypatch):
    backend = BACKENDS[language]
    monkeypatch.setattr(backend, "packages", {"not_installed.at_all": "a-distribution"})
    with pytest.raises(HarnessError, match=re.escape(install_command(language))):
        backend.require()


def test_thunderkittens_says_how_to_name_its_checkout(monkeypatch, tmp_path):
    monkeypatch.delenv("THUNDERKITTENS_ROOT", raising=False)
    with pytest.raises(HarnessError, match=r"THUNDERKITTENS_ROOT is not set.*git clone"):
        BACKENDS["thunderkittens"].require()
    monkeypatch.setenv("THUNDERKITTENS_ROOT", str(tmp_path))
    with pytest.raises(HarnessError, match=r"holds no include/kittens.cuh"):
        BACKENDS["thunderkittens"].require()


@pytest.mark.nvcc
def test_any_offers_only_what_is_installed(monkeypatch):
    monkeypatch.delenv("THUNDERKITTENS_ROOT", raising=False)
    prompt = BACKENDS["any"].example(EvalSettings(backend="any"))
    assert "## cuda" in prompt and "## gluon" in prompt and "kittens" not in prompt.lower()
    assert "triton 3." in BACKENDS["any"].version() and "nvcc " in BACKENDS["any"].version()


@pytest.mark.parametrize("language", cases.LANGUAGES)
def test_each_example_is_python_in_every_precision(language):
    for precision in PRECISIONS:
        _, source = BACKENDS[language].known_good(EvalSettings(backend=language, precision=precision))
        assert "ModelNew" in compile(source, language, "exec").co_names
