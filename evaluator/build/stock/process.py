"""Calls torch's own build code. Each public function is the entry point of a confined process."""

import logging
import os
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension

from kernelsweep.evaluator.build.importing.request import ANY_NAME, ExtensionRequest
from kernelsweep.evaluator.isolation.channel import Channel

_ASK_TIMEOUT_S = 60.0


def stock_build(channel: Channel) -> None:
    request = ExtensionRequest(**channel.receive(_ASK_TIMEOUT_S))
    _prepare()
    try:
        cpp_extension.load(
            request.name,
            request.sources,
            extra_cflags=request.cflags,
            extra_cuda_cflags=request.cuda_cflags,
            extra_ldflags=request.ldflags,
            extra_include_paths=request.include_paths,
            build_directory=os.getcwd(),
            with_cuda=request.with_cuda,
        )
    except OSError as error:
        channel.send({"fault": str(error)})
    except Exception as error:
        print(str(error).removeprefix(f"Error building extension '{request.name}': "), flush=True)
        channel.send({"built": False})
    else:
        channel.send({"built": True})


def stock_flags(channel: Channel) -> None:
    """Lets torch go as far as writing its ninja file, and reports the flags that it would write."""
    with_cuda = channel.receive(_ASK_TIMEOUT_S)["with_cuda"]
    _prepare()
    flags: dict[str, Any] = {}
    vars(cpp_extension).update(
        _write_ninja_file=lambda **given: flags.update(given),
        _run_ninja_build=lambda *_, **__: None,
    )
    Path("main.cpp").touch()
    try:
        cpp_extension.load(ANY_NAME, ["main.cpp"], build_directory=os.getcwd(), with_cuda=with_cuda)
    except Exception as error:
        channel.send({"error": f"{type(error).__name__}: {error}"})
    else:
        channel.send({name: flags[name] or [] for name in ("cflags", "cuda_cflags", "ldflags")})


def _prepare() -> None:
    logging.disable(logging.WARNING)
    # torch read these when it was imported, before this process had its environment.
    vars(cpp_extension).update(
        CUDA_HOME=os.environ.get("CUDA_HOME"),
        CUDNN_HOME=os.environ.get("CUDNN_HOME"),
        _import_module_from_library=lambda *_, **__: None,
    )
