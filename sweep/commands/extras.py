"""Commands whose packages are an extra."""

import importlib.util

from kernelsweep.conf.extras import install_command
from kernelsweep.sweep.errors import UsageError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UsageError(f"it needs {', '.join(missing)}: {install_command(extra)}")
