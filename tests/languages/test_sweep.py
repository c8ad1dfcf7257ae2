"""One sweep, through Ray, compares three languages. The model is scripted."""

import json
import re

import pytest

from tests.agents.provider import Provider, call
from tests.languages import cases
from tests.sweep.harness import kernelsweep, rows, served_by, write_config

LOOKED_UP = {"tilelang": "T.Parallel", "cute": "cute.ceil_div", "gluon": "gl.arange"}


def copy_the_example(request):
    prompt = "\n".join(str(message["content"]) for message in request.messages[:2])
    if request.turn == 1:
        name = LOOKED_UP[re.search(r"Backend: (\w+)", prompt)[1]]
        return call("lookup_api", raw=json.dumps({"name": name}))
    return call("submit_kernel", kernel_code=re.findall(r"```python\n(.*?)```", prompt, re.DOTALL)[-1])


def sweep(folder, provider):
    problems = folder / "problems"
    problems.mkdir()
    (problems / "1_product.py").write_text(cases.problem())
    (problems / "2_ragged.py").write_text(cases.problem().replace("64, 256", "333, 777"))
    shared = {"tools": ["lookup_api"], "compile_baseline": False, "timing_budget_s": 0.1}
    return write_config(
        folder,
        run_dir=str(folder / "run"),
        problems={"paths": [str(problems)]},
        models={"scripted": served_by(provider, "scripted")},
        variants={language: {"backend": language, **shared} for language in LOOKED_UP},
        cluster={"max_devices": 1},
    )


@pytest.mark.gpu
def test_three_languages_on_the_same_problems(tmp_path):
    for language in LOOKED_UP:
        cases.need(language)
    with Provider(copy_the_example) as provider:
        print(kernelsweep("run", "--config", sweep(tmp_path, provider)))
    table = rows(tmp_path / "run")
    found = sorted((row["variant"], row["language"], row["status"], row["error"]) for row in table)
    assert found == sorted((language, language, "correct", None) for language in LOOKED_UP for _ in range(2))
    assert all(row["speedup"] and row["backend_version"] for row in table)
    answers = [request.messages[-1]["content"] for request in provider.requests if request.turn == 2]
    assert len(answers) == 6 and all(re.search(r"\.(Parallel|ceil_div|arange)\(", text) for text in answers)
