import json
import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def kernelsweep_command():
    def run(*arguments, **environment):
        command = [sys.executable, "-m", "kernelsweep.sweep.cli", *map(str, arguments)]
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    return run


@pytest.fixture(scope="session")
def check(kernelsweep_command, tmp_path_factory):
    """`kernelsweep check --json` with an empty cache, so that everything is measured. Rows by problem."""

    def run(*arguments, **environment):
        environment.setdefault("KERNELSWEEP_CACHE_DIR", tmp_path_factory.mktemp("cache"))
        done = kernelsweep_command("check", "--json", *arguments, **environment)
        assert done.returncode == 0, done.stderr + done.stdout
        return {row["problem"]: row for row in json.loads(done.stdout)}

    return run
