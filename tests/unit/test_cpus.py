import math

import pytest

from rolemaker._util import cpus, memory
from rolemaker._util.cpus import Allowance


def fake_proc(folder, cgroup, mount, files):
    """The two files of /proc/self, and a cgroup tree that is mounted at ``folder``/tree."""
    root, kind, options = mount
    (folder / "cgroup").write_text(cgroup)
    (folder / "mountinfo").write_text(
        "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        f"36 22 0:33 {root} {folder}/tree rw,nosuid shared:9 - {kind} cgroup {options}\n"
    )
    for name, text in files.items():
        (folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "tree" / name).write_text(text + "\n")
    return str(folder)


V1 = {"cpu.cfs_quota_us": "800000", "cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup", "mount", "files", "expected"),
    [
        ("0::/\n", ("/", "cgroup2", "rw"), {"cpu.max": "800000 100000"}, 8),
        ("0::/\n", ("/", "cgroup2", "rw"), {"cpu.max": "max 100000"}, math.inf),
        (
            "0::/pod/box\n",
            ("/", "cgroup2", "rw"),
            {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "400000 100000"},
            1.5,
        ),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/docker/a\n",
            ("/docker/a", "cgroup", "rw,cpu,cpuacct"),
            V1,
            8,
        ),
        ("2:cpu:/\n", ("/", "cgroup", "rw,cpu"), V1 | {"cpu.cfs_quota_us": "-1"}, math.inf),
    ],
)
def test_the_tightest_quota_counts(tmp_path, cgroup, mount, files, expected):
    found = cpus.quotas(fake_proc(tmp_path, cgroup, mount, files))
    assert min((quota for quota, _ in found), default=math.inf) == expected


def test_processes_share_a_cgroups_quota_and_add_up_those_of_several():
    host = frozenset(range(128))
    assert cpus.count([Allowance(host, 8, cgroup=1)] * 16) == 8
    assert cpus.count([Allowance(host, 1.5, cgroup) for cgroup in (1, 2, 3)]) == 5
    assert cpus.count([Allowance(frozenset([core]), 8, cgroup=1) for core in (0, 1)]) == 2
    assert cpus.count([Allowance(host)]) == 128


@pytest.mark.parametrize(
    ("cgroup", "mount", "files", "expected"),
    [
        (
            "0::/box\n",
            ("/", "cgroup2", "rw"),
            {
                "memory.max": "max",
                "box/memory.max": "1000",
                "box/memory.current": "900",
                "box/memory.stat": "anon 600\ninactive_file 200\nactive_file 50\nshmem 50",
            },
            [350],
        ),
        (
            "4:memory:/\n",
            ("/", "cgroup", "rw,memory"),
            {"memory.limit_in_bytes": "9", "memory.usage_in_bytes": "2", "memory.stat": "rss 2"},
            [7],
        ),
    ],
)
def test_a_memory_limit_leaves_what_is_unused_or_only_cached(
    tmp_path, cgroup, mount, files, expected
):
    assert set(memory.headrooms(fake_proc(tmp_path, cgroup, mount, files))) == set(expected)
