import pynvml
import pytest

from kernelsweep.evaluator.isolation import cgroup
from kernelsweep.evaluator.station.gpu_troubles import gpu_troubles

GIB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/slurm/job/step", "slurm/job", ("memory.max", "memory.current", "file")),
        ("0::/", "", ("memory.max", "memory.current", "file")),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
        ),
    ],
)
def test_memory_is_the_cgroups(tmp_path, monkeypatch, membership, folder, files):
    group = tmp_path / "groups" / folder
    (group / "step").mkdir(parents=True)
    (group / "step/memory.max").write_text("max\n")
    (group / files[0]).write_text(f"{GIB}\n")
    (group / files[1]).write_text(f"{GIB - 100}\n")
    (group / "memory.stat").write_text(f"anon 5\n{files[2]} 20\n")
    (tmp_path / "own").write_text(membership + "\n")
    monkeypatch.setattr(cgroup, "_CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(cgroup, "_MEMBERSHIP", tmp_path / "own")
    assert cgroup.host_memory() == (GIB, 120)


HEALTHY = {
    "nvmlInit": None,
    "nvmlSystemGetCudaDriverVersion": 13000,
    "nvmlSystemGetDriverVersion": "550.1",
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": 0,
    "nvmlDeviceGetComputeMode": pynvml.NVML_COMPUTEMODE_DEFAULT,
    "nvmlDeviceGetMigMode": pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED),
}


@pytest.mark.parametrize(
    ("answers", "said"),
    [
        ({}, None),
        ({"nvmlInit": pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)}, None),
        ({"nvmlInit": pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)}, "version mismatch"),
        ({"nvmlSystemGetCudaDriverVersion": 12040}, "Install driver 580 or later"),
        ({"nvmlDeviceGetComputeMode": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS}, "compute mode"),
        ({"nvmlDeviceGetMigMode": [1, 1]}, "MIG"),
        ({"mps": True}, "MPS"),
    ],
)
def test_a_driver_or_mode_that_would_spoil_a_run_is_named(monkeypatch, tmp_path, answers, said):
    def answering(answer):
        def function(*_):
            if isinstance(answer, Exception):
                raise answer
            return answer

        return function

    for name in HEALTHY:
        monkeypatch.setattr(pynvml, name, answering((HEALTHY | answers)[name]))
    monkeypatch.setattr("kernelsweep.evaluator.station.gpu_troubles.torch_cuda_major", lambda: 13)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    if "mps" in answers:
        (tmp_path / "control").touch()
    assert [said in trouble for trouble in gpu_troubles()] == ([True] if said else [])
