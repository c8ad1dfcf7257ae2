"""Commands whose packages are an extra."""

import importlib.util

from kernelsweep.sweep.errors import UsageError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UsageError(f"it needs {', '.join(missing)}: pip install 'kernelsweep[{extra}]'")
