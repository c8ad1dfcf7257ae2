"""A kernel language: plain C, called through ctypes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelsweep.plugins import Backend

_EXAMPLE = '''\
Write plain C, and compile it with `c_kernel`. Tensors arrive as pointers. This one computes `a * b + 1`:

```python
import torch
from kernelsweep_example.runtime import c_kernel

multiply_add = c_kernel("multiply_add", """
void multiply_add(const float* a, const float* b, float* out, long n) {
  for (long i = 0; i < n; i++) out[i] = a[i] * b[i] + 1;
}""")


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        out = torch.empty_like(a)
        multiply_add(a, b, out, a.numel())
        return out
```'''


class PlainC(Backend):
    device_type = "cpu"
    compile_errors = ("CompileError",)

    def example(self, settings: Any) -> str:
        return _EXAMPLE

    def prepare(self, cache: Path, arch: str | None) -> None:
        from kernelsweep_example import runtime  # it imports torch, which the driver has no need of

        runtime.cache = cache

    def compiled_kernels(self) -> Mapping[str, bool]:
        from kernelsweep_example import runtime

        return dict.fromkeys(runtime.compiled, True)
