"""Import one submission with torch's own `load_inline`, and write down what it built.

    python benchmarks/stock_build.py PROBLEM.py SUBMISSION.py OUT_DIR

This is the yardstick for the corpus comparison, so it uses nothing of kernelsweep, and the
submission runs unconfined, as it does in KernelBench.
"""

import contextlib
import importlib.util
import inspect
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any


def main(problem: Path, submission: Path, out: Path) -> None:
    os.environ["TORCH_EXTENSIONS_DIR"] = str(out / "extensions")
    import torch
    from torch.utils import cpp_extension

    calls: list[dict[str, Any]] = []
    stock = cpp_extension._jit_compile

    def recorded(name: str, *args: Any, **kwargs: Any) -> Any:
        call: dict[str, Any] = {"name": name}
        calls.append(call)
        start, before = time.perf_counter(), os.times()
        try:
            bound = inspect.signature(stock).bind(name, *args, **kwargs)
            _add_cutlass(bound.arguments)
            result = stock(*bound.args, **bound.kwargs)
            call["library"] = getattr(result, "__file__", result)
            return result
        except Exception as error:
            call["error"] = str(error)
            raise
        finally:
            call["wall_s"] = time.perf_counter() - start
            call["cpu_s"] = sum(os.times()[2:4]) - sum(before[2:4])

    cpp_extension._jit_compile = recorded
    namespace: dict[str, Any] = {"__name__": "submission", "__file__": str(submission)}
    exec(problem.read_text(), namespace)
    error = None
    try:
        exec(compile(submission.read_text(), submission, "exec"), namespace)
        model_class = namespace["ModelNew"]
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    else:
        # Some submissions build in their constructor.
        with contextlib.suppress(Exception), torch.device("meta"):
            model_class(*namespace["get_init_inputs"]())
    (out / "stock.json").write_text(json.dumps({"error": error, "calls": calls}, indent=1))


def _add_cutlass(call: dict[str, Any]) -> None:
    """Code that includes CUTLASS gets the installed copy, without its assertions, as it does from us."""
    spec = importlib.util.find_spec("cutlass_library")
    text = "".join(Path(source).read_text() for source in call["sources"])
    if spec and spec.origin and re.search(r'#\s*include\s*[<"](cutlass|cute)/', text):
        source = Path(spec.origin).resolve().parent / "source"
        folders = [str(source / "include"), str(source / "tools/util/include")]
        call["extra_include_paths"] = [*(call["extra_include_paths"] or []), *folders]
        call["extra_cuda_cflags"] = [*(call["extra_cuda_cflags"] or []), "-DNDEBUG"]


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]))
