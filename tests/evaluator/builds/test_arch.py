"""A build is for the card that will run it, with all of that card's instructions."""

import pytest

from kernelsweep.evaluator.build.toolchain import default_arch_list, flags_for_card
from kernelsweep.evaluator.records.base import HarnessError
from tests.evaluator.builds.submissions import cuda_order
from tests.evaluator.builds.test_cuda import code_of, program

HOPPER_ONLY = program(device='asm volatile("wgmma.commit_group.sync.aligned;");')
OWN = "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"


def test_the_default_target_has_the_cards_own_instructions():
    assert [default_arch_list(arch) for arch in ("8.9", "9.0", "12.0")] == [
        "8.9+PTX",
        "9.0a+PTX",
        "12.0a+PTX",
    ]


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        (["-O3", "-arch", "native"], f"-O3 {OWN}"),
        (["--gpu-architecture=sm_90a"], OWN),
        (["-arch=sm_100f"], "-gencode=arch=compute_100f,code=[sm_100f,compute_100f]"),
        (["-Xcompiler=-march=native"], f"-Xcompiler=-march=native {OWN}"),
        (["-arch=sm_80"], "-arch=sm_80"),
        (["-arch=sm_90a", "-code=sm_90a"], "-arch=sm_90a -code=sm_90a"),
        (["-gencode", "arch=compute_90,code=sm_90"], "-gencode arch=compute_90,code=sm_90"),
    ],
)
def test_flags_that_would_miss_the_card_are_completed(given, passed):
    assert " ".join(flags_for_card(given, "9.0")) == passed


@pytest.mark.nvcc
@pytest.mark.parametrize("flags", [[], ["-arch=sm_90a"], ["-arch=native"]])
def test_hoppers_instructions_build(builder, tmp_path, flags):
    build = builder.build(cuda_order(HOPPER_ONLY, f"extra_cuda_cflags={flags}"))
    assert list(code_of(build, tmp_path / "a.so")) == ["sm_90a kernel(float*, int)"]
    assert build.build_path == "fast"


@pytest.mark.nvcc
def test_a_toolkit_that_does_not_know_the_card_is_our_fault(builder):
    with pytest.raises(HarnessError, match=r"cannot build for this card \(sm_990\)"):
        builder.build(cuda_order(program()).model_copy(update={"arch": "99.0"}))
