"""With made-up cgroup files, and stand-ins for CUDA."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from gradlint.runtime.record import memory_budget

HOST = 10_000
V2 = "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = "31 1 0:27 /docker/a /cg/memory rw - cgroup cgroup rw,memory\n"
NESTED = {
    "cg/job/step/memory.max": "max",
    "cg/job/step/memory.current": "100",
    "cg/job/memory.max": "1000",
    "cg/job/memory.current": "900",
    "cg/job/memory.stat": "anon 500\nshmem 100\nactive_file 100\ninactive_file 200",
}
CONTAINER = {
    "cg/memory/memory.limit_in_bytes": "1000",
    "cg/memory/memory.usage_in_bytes": "900",
    "cg/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "free"),
    [
        ("0::/job/step", V2, NESTED, 400),
        ("0::/job/step", V2, NESTED | {"cg/job/step/memory.max": "150"}, 50),
        ("0::/", V2, {"cg/memory.max": "100", "cg/memory.current": "120"}, 0),
        ("4:memory:/docker/a\n3:cpu:/b\n0::/", V2 + V1, CONTAINER, 150),
        ("4:memory:/docker/a", V1, CONTAINER | {"cg/memory/memory.limit_in_bytes": "9" * 18}, HOST),
        ("nonsense", "nonsense", {}, HOST),
    ],
    ids=["parent", "own", "exceeded", "v1", "unlimited", "unreadable"],
)
def test_the_tightest_cgroup_counts(groups, mounts, files, free, tmp_path, monkeypatch):
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory_budget, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    assert memory_budget.free_and_total(torch.device("cpu"))[0] == free


@pytest.mark.parametrize(("fraction", "room"), [(1.0, (800, 1000)), (0.25, (50, 250))])
def test_the_share_of_a_gpu_counts(fraction, room, monkeypatch):
    answers = {
        "mem_get_info": (700, 1000),
        "memory_reserved": 300,
        "memory_allocated": 200,
        "get_per_process_memory_fraction": fraction,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    device = torch.device("cuda", 0)
    assert memory_budget.free_and_total(device) == room
    assert memory_budget.MemoryBudget().is_roomy(device, 100) == (fraction == 1)
