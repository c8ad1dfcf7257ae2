"""Small runs, in KernelBench's layout and in ours."""

import json

import pyarrow.parquet as pq

from kernelsweep.sweep.cli import main

PROBLEM = """\
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return {}
def get_inputs():
    return [torch.randn(64, 64)]
def get_init_inputs():
    return []
"""
DOUBLE, ZERO = PROBLEM.format("2 * x"), PROBLEM.format("torch.zeros_like(x)")


def kernel(expression):
    return PROBLEM.format(expression).split("def get_inputs")[0].replace("Model(", "ModelNew(")


def result(sample=0, compiled=True, correct=False, runtime=-1.0, **metadata):
    stats = {"mean": runtime, "std": 0.25, "num_trials": 100} if runtime > 0 else {}
    return {
        "sample_id": sample,
        "compiled": compiled,
        "correctness": correct,
        "metadata": {"hardware": "Old GPU", **metadata},
        "runtime": runtime,
        "runtime_stats": stats,
    }


def checkout(root, kernels, results, name="my run", level=1):
    """`kernels` maps (problem, sample) to code. Problem 1 doubles its input, and problem 2 is always zero."""
    problems, folder = root / "KernelBench" / f"level{level}", root / "runs" / name
    problems.mkdir(parents=True, exist_ok=True)
    folder.mkdir(parents=True)
    (problems / "1_double.py").write_text(DOUBLE)
    (problems / "2_zero.py").write_text(ZERO)
    for (problem, sample), code in kernels.items():
        (folder / f"level_{level}_problem_{problem}_sample_{sample}_kernel.py").write_bytes(code.encode())
    if results is not None:
        (folder / "eval_results.json").write_text(json.dumps(results))
    return folder


def command(*words):
    return main(list(map(str, words)))


def rows(run, table="episodes"):
    found = pq.read_table(run / f"{table}.parquet").to_pylist()
    return sorted(found, key=lambda row: (row["model"], row["level"] or 0, row["problem"], row["sample"]))


def column(run, name):
    return [row[name] for row in rows(run)]
