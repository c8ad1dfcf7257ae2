"""How a submission is built and judged."""

import math
from dataclasses import dataclass

# Each backend and the kind of device that it runs on.
BACKENDS = {"cuda": "cuda", "triton": "cuda", "cpp": "cpu"}

# Each precision and KernelBench's atol and rtol for it.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 1e-2}

MAX_SOURCE_BYTES = 1 << 20

_POSITIVE = (
    "trials",
    "timing_budget_s",
    "timeout_s",
    "build_timeout_s",
    "memory_limit_gb",
    "cpu_threads",
    "review_speedup",
)


@dataclass
class EvalSettings:
    backend: str = "cuda"
    precision: str = "fp32"
    trials: int = 5
    atol: float | None = None
    rtol: float | None = None
    tf32: bool = False
    compile_baseline: bool = True
    require_custom_kernel: bool = True
    review_speedup: float = 10.0
    profile_submission: bool = False
    timing_budget_s: float = 2.0
    timeout_s: float = 120.0
    build_timeout_s: float = 600.0
    memory_limit_gb: float = 64.0
    cpu_threads: int = 1
    stock_build: bool = False
    # Of the final inputs. Left out, each submission gets a secret one, which its verdict records.
    seed: int | None = None

    def __post_init__(self) -> None:
        self.backend = self.backend.strip().lower()
        self.precision = self.precision.strip().lower()
        for name, choices in (("backend", BACKENDS), ("precision", TOLERANCES)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in _POSITIVE:
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number, not {getattr(self, name)}")
        for name in ("atol", "rtol"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} must be zero or more, not {getattr(self, name)}")

    @property
    def device_type(self) -> str:
        return BACKENDS[self.backend]
