import functools
import os
import shutil
from contextlib import nullcontext

import pytest
from filelock import FileLock

# Asking torch about the GPU must not create a CUDA context in the test process.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


@functools.cache
def _has(marker):
    import torch

    if marker == "gpu":
        return torch.cuda.is_available()
    return torch.version.cuda is not None and shutil.which("nvcc") is not None


def pytest_runtest_setup(item):
    for marker, need in (("gpu", "an NVIDIA GPU"), ("nvcc", "nvcc and a CUDA build of torch")):
        if item.get_closest_marker(marker) and not _has(marker):
            pytest.skip(f"needs {need}")


@pytest.fixture(autouse=True)
def _card_alone(request, tmp_path_factory):
    """Tests that run side by side take turns with the card, since a busy one gives no times."""
    shared_by_workers = tmp_path_factory.getbasetemp().parent
    with (
        FileLock(shared_by_workers / "card.lock") if request.node.get_closest_marker("gpu") else nullcontext()
    ):
        yield
