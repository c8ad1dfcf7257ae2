"""The environment of a confined process. It is an allow-list, so no key can slip through."""

import importlib.util
import os
import site
import sys
from pathlib import Path

import kernelsweep
from kernelsweep.evaluator.isolation.policy import Policy

SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_PASSED = (
    *("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "CUDAHOSTCXX", "NVCC_CCBIN", "CONDA_BUILD_SYSROOT"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TRITON_PTXAS_PATH", "TRITON_LIBCUDA_PATH"),
    *("PYTHONHOME", "PYTHONNOUSERSITE", "TZ"),
)


def clean_environment() -> dict[str, str]:
    env = {name: os.environ[name] for name in _PASSED if name in os.environ}
    env |= {name: _joined(folders_in(name)) for name in SEARCH_PATHS if folders_in(name)}
    # ninja lies beside the interpreter, whether or not its environment was activated.
    env["PATH"] = _joined([os.path.dirname(sys.executable), *(folders_in("PATH") or os.get_exec_path({}))])
    package_parent = os.path.dirname(os.path.dirname(os.path.abspath(kernelsweep.__file__)))
    installed = package_parent in (*site.getsitepackages(), site.getusersitepackages())
    python_path = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
    env["PYTHONPATH"] = _joined(python_path if installed else [package_parent, *python_path])
    return (
        env
        | bytecode_environment()
        | {
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONUNBUFFERED": "1",
            "LANG": "C.UTF-8",
            "USER": "kernelsweep",
            "HF_HUB_CACHE": str(hub_cache()),
            "HF_HUB_OFFLINE": "1",
        }
    )


def confined_environment(policy: Policy) -> dict[str, str]:
    scratch = os.path.abspath(policy.scratch)
    env = clean_environment() | {"HOME": scratch, "TMPDIR": scratch} | dict(policy.env)
    return env if policy.gpu else env | {"CUDA_VISIBLE_DEVICES": ""}


def bytecode_environment() -> dict[str, str]:
    """Some images ship torch without bytecode, which triples its import time. Then we keep our own."""
    if sys.pycache_prefix:
        return {"PYTHONPYCACHEPREFIX": os.path.abspath(sys.pycache_prefix), "PYTHONDONTWRITEBYTECODE": ""}
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not os.path.exists(torch.cached):
        return {"PYTHONPYCACHEPREFIX": str(cache_root() / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    return {"PYTHONDONTWRITEBYTECODE": "1" if sys.dont_write_bytecode else ""}


def cache_root() -> Path:
    return Path(os.environ.get("KERNELSWEEP_CACHE_DIR") or "~/.cache/kernelsweep").expanduser().absolute()


def hub_cache() -> Path:
    """Hugging Face's downloaded models. Its token lies beside this folder, not in it."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    return Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or f"{home}/hub")).absolute()


def folders_in(variable: str) -> list[str]:
    return [entry for entry in os.environ.get(variable, "").split(":") if os.path.isabs(entry)]


def _joined(folders: list[str]) -> str:
    return ":".join(dict.fromkeys(folders))
