import re
import shlex

import pytest

from kernelsweep.conf import extras
from kernelsweep.conf.registry import PROJECT_FILE


@pytest.mark.parametrize("checkout", [True, False])
def test_an_extra_is_installed_by_the_names_of_its_own_packages(checkout, monkeypatch, tmp_path):
    if not checkout:
        monkeypatch.setattr(extras, "PROJECT_FILE", tmp_path / "pyproject.toml")
    assert shlex.split(extras.install_command("models")) == ["pip", "install", "einops", "transformers>=4.45"]


def test_no_page_or_message_installs_the_package_by_its_name():
    root = PROJECT_FILE.parent
    folders = ("agents", "analysis", "conf", "docs", "evaluator", "problems", "sweep")
    files = [*root.glob("*.md"), *(f for name in folders for f in (root / name).rglob("*.*"))]
    texts = {file: file.read_text() for file in files if file.suffix in (".md", ".py", ".html")}
    by_name = re.compile(r"kernelsweep\[|pip install ['\"]?kernelsweep")
    assert root / "README.md" in texts
    assert [file for file, text in texts.items() if by_name.search(text)] == []
