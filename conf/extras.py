"""How to install one of kernelsweep's extras.

The package is on no index, so a command that named it could install a stranger's package. The command
names the extra's own packages, which also works where kernelsweep was installed without a checkout.
"""

import importlib.metadata
import shlex
import tomllib

from kernelsweep.conf.registry import OWN_PACKAGE, PROJECT_FILE


def install_command(extra: str) -> str:
    return shlex.join(["pip", "install", *_requirements(extra)])


def _requirements(extra: str) -> list[str]:
    if PROJECT_FILE.exists():
        project = tomllib.loads(PROJECT_FILE.read_text(encoding="utf-8"))["project"]
        return list(project["optional-dependencies"][extra])
    listed = (line.partition(";") for line in importlib.metadata.requires(OWN_PACKAGE) or ())
    return [package for package, _, marker in listed if marker.strip() == f"extra == '{extra}'"]
