"""The limits of a container, read from files laid out as the kernel's are."""

import pytest

from pipeline import cgroup
from pipeline.runner import memory

MIB = 1 << 20
V2 = ["/ {top} rw - cgroup2 cgroup2 rw"]
V1 = ["{root} {top}/memory rw - cgroup cgroup rw,memory", "{root} {top}/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct"]


@pytest.fixture
def confine(tmp_path, monkeypatch):
    def confine(membership, mounts, files, root="/"):
        lines = (f"30 20 0:26 {mount.format(top=tmp_path / 'top', root=root)}" for mount in mounts)
        for name, text in {"../cgroup": membership, "../mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "top" / name).write_text(f"{text}\n")

    (tmp_path / "top").mkdir()
    monkeypatch.setattr(cgroup, "_PROCESS", tmp_path)
    monkeypatch.setattr(cgroup.os, "sched_getaffinity", lambda _: range(64))
    cgroup._folders.cache_clear()
    yield confine
    cgroup._folders.cache_clear()


def test_the_tightest_limit_above_the_process_counts(confine):
    files = {
        "job/memory.max": 900 * MIB,
        "job/memory.current": 800 * MIB,
        "job/memory.stat": f"anon 5\nfile {400 * MIB}\nactive_file {50 * MIB}\ninactive_file {150 * MIB}",
        "job/cpu.max": "250000 100000",
        "job/step/memory.max": "max",
        "job/step/memory.high": 700 * MIB,
        "job/step/memory.current": 100 * MIB,
        "job/step/cpu.max": "max 100000",
    }
    confine("0::/job/step", V2, files)
    assert (memory.total(), memory.available(), cgroup.cpus()) == (700 * MIB, 300 * MIB, 3)
    assert "limited to 700 MiB" in memory.container_note()


@pytest.mark.parametrize(("root", "below"), [("/", "docker/abc/"), ("/docker/abc", ""), ("/elsewhere", "")])
def test_version_1_is_read_wherever_the_group_is_mounted(confine, root, below):
    files = {
        f"memory/{below}memory.limit_in_bytes": 500 * MIB,
        f"memory/{below}memory.usage_in_bytes": 450 * MIB,
        f"memory/{below}memory.stat": f"inactive_file 0\ntotal_inactive_file {100 * MIB}",
        f"cpu/{below}cpu.cfs_quota_us": 50000,
        f"cpu/{below}cpu.cfs_period_us": 100000,
    }
    confine("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/", V1, files, root)
    assert (memory.total(), memory.available(), cgroup.cpus()) == (500 * MIB, 150 * MIB, 1)


@pytest.mark.parametrize("mounts", [V1, []])
def test_without_a_limit_the_machine_counts(confine, mounts):
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    confine("4:memory:/\n2:cpu,cpuacct:/", mounts, files)
    assert (cgroup.memory_limit(), cgroup.memory_available(), cgroup.cpus()) == (None, None, 64)
    assert memory.container_note() == ""
