"""Which GPU a CUDA build is for. The builder sees no card, so nothing may be left for nvcc to guess."""

import re

from kernelsweep.evaluator.build.toolchain import Toolchain
from kernelsweep.evaluator.records.base import HarnessError

# From Hopper on, a card's own instructions, such as wgmma, need the target that ends in `a`.
_FIRST_WITH_OWN_TARGET = 9
_ARCH = re.compile(r"(?<!\S)(?:--?arch|--gpu-architecture)[= ]+(native|sm_\d+[af])(?!\S)")
_CODE = re.compile(r"(?<!\S)(--?code|--gpu-code)[= ]")
_ANY_TARGET = re.compile(r"(?<!\S)(--?arch|--gpu-architecture|--?gencode|--generate-code)[= ]")


def default_arch_list(arch: str | None) -> str:
    """TORCH_CUDA_ARCH_LIST for a card of this compute capability."""
    return f"{_target(arch)}+PTX"


def gpu_code(arch: str) -> str:
    """A compiler's name for a card of this compute capability, such as sm_90a."""
    return f"sm_{_target(arch).replace('.', '')}"


def flags_for_card(flags: list[str], arch: str | None) -> list[str]:
    """The submission's nvcc flags, with the card's target wherever they would not build for it."""
    text, own = " ".join(flags), _target(arch).replace(".", "")
    if "arch" in text and not _ANY_TARGET.search(text):
        # torch takes any flag with these letters for a target, such as -march, and then gives none itself.
        return [*flags, _gencode(own)]
    if _CODE.search(text) or not _ARCH.search(text):
        return flags
    # nvcc reads -arch=sm_90a as plain compute_90 too, where wgmma is an error.
    return [_ARCH.sub(lambda found: _gencode(own if found[1] == "native" else found[1][3:]), text)]


def require_support(tools: Toolchain, arch: str | None) -> None:
    """A toolkit that does not know the card is our fault, and must not look like a submission's error."""
    if (code := f"sm_{_target(arch).replace('.', '').rstrip('a')}") not in tools.gpu_codes:
        raise HarnessError(
            f"nvcc {'.'.join(map(str, tools.cuda_version))} at {tools.nvcc} cannot build for this card "
            f"({code}); it knows {tools.gpu_codes[0]} to {tools.gpu_codes[-1]}. Install a CUDA toolkit that "
            "can, and put its nvcc on PATH or set CUDA_HOME."
        )


def _target(arch: str | None) -> str:
    if arch is None:
        raise HarnessError("a CUDA build needs the compute capability of the GPU that will run it")
    return f"{arch}a" if int(arch.partition(".")[0]) >= _FIRST_WITH_OWN_TARGET else arch


def _gencode(number: str) -> str:
    return f"-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]"
