"""torch's own build, and its own flags for the fast one. Both are asked of torch in a confined process."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.build.importing.request import ExtensionRequest
from kernelsweep.evaluator.build.pool import (
    SETUP_TIMEOUT_S,
    BuildContext,
    CompileFailed,
    Fallback,
    compiler_policy,
    read_output,
    write_files,
)
from kernelsweep.evaluator.build.toolchain import Toolchain
from kernelsweep.evaluator.isolation.channel import ChannelClosed, ChannelGarbled
from kernelsweep.evaluator.isolation.forkserver import shared_server
from kernelsweep.evaluator.isolation.policy import Exit
from kernelsweep.evaluator.records.base import HarnessError

# Lets the sanitizer and the profiler name source lines. Unlike -G, it keeps optimisation on.
LINE_INFO = "-lineinfo"
_GRACE_S = 60.0


@dataclass(frozen=True)
class StockFlags:
    """The flags that torch gives every extension, less the one that defines the extension's name."""

    cxx: list[str]
    nvcc: list[str]
    link: list[str]


def build_stock(
    context: BuildContext,
    tools: Toolchain,
    request: ExtensionRequest,
    arch_list: str,
    readable: Sequence[Path] = (),
) -> bytes:
    request = request.model_copy(update={"cuda_cflags": [*request.cuda_cflags, LINE_INFO]})
    with context.cache.scratch() as folder, context.slot("stock", len(request.sources)) as jobs:
        write_files(folder, request.files)
        env = tools.env | {"TORCH_CUDA_ARCH_LIST": arch_list, "MAX_JOBS": str(jobs)}
        reply, ended = _ask_torch(
            context, "stock_build", request.model_dump(), folder, env, context.timeout_s, readable
        )
        if "fault" in reply:
            raise HarnessError(f"the stock build could not run: {reply['fault']}")
        if reply.get("built") and (library := read_output(folder / f"{request.name}.so")):
            return library
        context.raise_if_our_fault(Exit(code=1, output=ended.output))
        raise CompileFailed(ended.output.replace(f"{folder}/", ""))


def stock_flags(context: BuildContext, tools: Toolchain, arch_list: str) -> StockFlags:
    def ask() -> bytes:
        with context.cache.scratch() as folder:
            env = tools.env | {"TORCH_CUDA_ARCH_LIST": arch_list}
            reply, _ = _ask_torch(
                context, "stock_flags", {"with_cuda": bool(tools.cuda_home)}, folder, env, SETUP_TIMEOUT_S
            )
        if "error" in reply:
            raise Fallback(f"torch gave no flags: {reply['error']}")
        return json.dumps(reply).encode()

    flags = json.loads(context.cached(digest("flags", tools.fingerprint, arch_list), ask))
    return StockFlags(*(_words(flags[name]) for name in ("cflags", "cuda_cflags", "ldflags")))


def _words(flags: list[str]) -> list[str]:
    return [word for word in shlex.split(" ".join(flags)) if not word.startswith("-DTORCH_EXTENSION_NAME=")]


def _ask_torch(
    context: BuildContext,
    function: str,
    question: dict[str, Any],
    folder: Path,
    env: dict[str, str],
    timeout_s: float,
    readable: Sequence[Path] = (),
) -> tuple[dict[str, Any], Exit]:
    target = f"kernelsweep.evaluator.build.stock.process:{function}"
    child = shared_server().spawn(target, compiler_policy(folder, env, readable), timeout_s)
    with context.pool.watching(child):
        try:
            child.channel.send(question)
            reply = child.channel.receive(timeout_s + _GRACE_S)
        except (ChannelClosed, ChannelGarbled, TimeoutError):
            ended = context.raise_if_our_fault(child.cause_of_death())
            raise HarnessError(f"torch's build {ended.describe()}: {ended.output[-1000:]}") from None
        return reply, child.stop()
