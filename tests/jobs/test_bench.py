import csv
import importlib.util
import json
import sys

import numpy as np
import pytest
from support import execute, mpirun, need, succeeded

from rolemaker.bench import cases, point_to_point
from rolemaker.bench.options import COLLECTIVES, POINT_TO_POINT, Options
from rolemaker.bench.sweep import Sweep
from rolemaker.testing import run

BENCH = ["-m", "rolemaker", "bench", "--iterations", "2"]
CALLS = [*COLLECTIVES, *POINT_TO_POINT]


def test_it_starts_its_own_ranks_and_writes_files(tmp_path):
    files = ["--csv", tmp_path / "rows.csv", "--plot", tmp_path / "plot.png"]
    options = ["-n", 2, "--sizes", "8,100 KiB", "--no-gloo", *files]
    text = succeeded(execute([sys.executable, *BENCH, *options], timeout=200))
    assert text.startswith("# rolemaker:")
    assert "2 ranks on " in text
    assert max(map(len, text.splitlines())) <= 100
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [row["bytes"] for row in rows] == ["0", *["8", "102400"] * 4]
    assert all(row["wrong"] == "0" and float(row["mpi4py_us"]) > 0 for row in rows)
    row = rows[2]
    assert " ".join(list(row)[:18]) == (  # the first release's columns, in its order
        "collective ranks bytes time_us min_us mean_us max_us median_us p99_us algbw_gbs busbw_gbs "
        "wrong mpi4py_us mpi4py_ratio copy_us copy_ratio gloo_us gloo_ratio"
    )
    assert row["command"].startswith("rolemaker bench --iterations 2 -n 2 --sizes '8,100 KiB' ")
    assert row["library"] in text
    assert row["compiled_core"] in ("True", "False")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_some_roles_in_two_groups_at_once_under_mpirun():
    ranks = ["--layout", "xpu:1,server:1,worker:*", "--group", "worker,server", "--split", "role"]
    options = [*ranks, "--dtype", "float16", "--op", "mean", "--sizes", "70K", "--json"]
    found = json.loads(succeeded(mpirun(4, *BENCH, *options, timeout=200)))
    rows = [(row["subgroup"], row["ranks"], row["wrong"]) for row in found["rows"]]
    assert rows == [("workers", 2, 0), ("servers", 1, 0)] * 5
    assert (found["dtype"], found["op"]) == ("float16", "mean")


def test_torch_tensors_with_gloo_beside_them():
    need(importlib.util.find_spec("torch"), "torch")
    options = ["--collectives", "all", "--sizes", "8", "--arrays", "torch", "--json"]
    outcome = mpirun(2, *BENCH, *options, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=200)
    rows = json.loads(succeeded(outcome))["rows"]
    without = {row["collective"] for row in rows if not row["gloo_us"]}
    assert without == {"all_reduce_many", "reduce_scatter", *POINT_TO_POINT}


def test_a_mistake_that_only_the_ranks_can_find_gets_one_clear_error():
    outcome = mpirun(1, *BENCH, "--group", "x")
    assert outcome.status != 0
    assert "No group has the roles ['x']" in outcome.stderr
    assert "Traceback" not in outcome.stderr


@pytest.fixture(scope="module")
def findings():
    """By rank. One job serves the tests below, since starting it is most of their cost."""

    class Broken:
        """A group whose barrier does not wait, and whose other call spoils its last value."""

        def __init__(self, group, call):
            self.group, self.call = group, call

        def __getattr__(self, name):
            right = getattr(self.group, name)

            def spoiled(*arguments, **keywords):
                result = right(*arguments, **keywords)
                if result is not None:
                    (result[-1] if isinstance(result, list) else result)[-1] += 1
                return result

            return right if name != self.call else (lambda: None) if name == "barrier" else spoiled

    def caught(world, name, out):
        module = point_to_point if name in POINT_TO_POINT else cases
        broken = Broken(world, "recv" if name in POINT_TO_POINT else name)
        case = module.make_case(broken, name, 64, Options("int32", out=out))
        return case.count_wrong() if module is cases or module.takes_part(world) else 0

    def raw_is_right(world, name, size):
        """Each of mpi4py's ways gives our result, so it does the same work."""
        case = cases.make_case(world, name, size, Options("int32"))
        case.count_wrong()
        outs = case.ours.names["out"]
        outs = outs if isinstance(outs, list) else [] if outs is None else [outs]
        ours, are_right = [out.copy() for out in outs], []
        for raw in case.raw:
            for out in outs if (name, world.rank) != ("broadcast", 0) else []:
                out.fill(-1)
            exec(raw.code, dict(raw.names))
            are_right += map(np.array_equal, ours, outs)
        return all(are_right)

    def body(job):
        world, rows = job.world, []
        for options in (
            Options("int8", "sum", out="none"),
            Options("float64", "prod", out="in-place"),
            Options("float32", "max", arrays="shared"),
        ):
            sweep = Sweep(world, options._replace(iterations=1), copy_rate=1e6)
            rows += [sweep.measure(name, size) for name in CALLS for size in (8, 70_000)]
        shared = cases.make_case(world, "all_reduce", 64, Options(arrays="shared"))
        return {
            "rows": rows,
            "caught": {
                (name, out): caught(world, name, out)
                for name in CALLS
                for out in ("separate", "none")
            },
            "raw": {
                (name, size): raw_is_right(world, name, size)
                for name in COLLECTIVES[1:]
                for size in (240, 400)
            },
            "mixed": np.shares_memory(shared.ours.names["x"], shared.raw[0].names["x"][0]),
        }

    return run(body, 3, timeout=200)


def test_every_call_is_measured_and_right(findings):
    rows = findings[0]["rows"]
    assert [row["collective"] for row in rows[:24:2]] == CALLS
    assert [row for row in rows if row["wrong"] or not row["mpi4py_us"]] == []
    assert all(row["min_us"] <= row["time_us"] <= row["max_us"] for row in rows)
    assert [row["ranks"] for row in rows[:24:2]] == [3] * 10 + [2] * 2


def test_bandwidths_are_as_in_nccl_tests(findings):
    rows = findings[0]["rows"][3:24:2]
    moved = [row["algbw_gbs"] * row["time_us"] * 1e3 / row["bytes"] for row in rows]
    assert moved == pytest.approx([1, 1, 1, 1, 3, 1, 3, 1, 1, 1, 1])
    thirds = [3 * row["busbw_gbs"] / row["algbw_gbs"] for row in rows]
    assert thirds == pytest.approx([4, 4, 3, 2, 2, 3, 2, 2, 2, 3, 3])


def test_the_copy_limit_counts_the_bytes_of_all_results(findings):
    rows = findings[0]["rows"][3:24:2]
    counts = [row["copy_us"] / row["bytes"] for row in rows]  # at one byte in each µs
    assert counts == pytest.approx([3, 3, 1, 1, 9, 2, 3, 1, 3, 1, 1])


def test_wrong_values_are_counted(findings):
    usual, rooted = [1, 1, 1], [1, 0, 0]
    special = {"reduce": rooted, "gather": rooted, "latency": [1, 0, 1], "bandwidth": [0, 0, 1]}
    for name, out in findings[0]["caught"]:
        if name != "barrier":
            counts = [each["caught"][name, out] for each in findings]
            assert counts == special.get(name, usual), (name, out)


def test_a_barrier_that_does_not_wait_is_caught(findings):
    assert sum(each["caught"]["barrier", "separate"] for each in findings) > 0


def test_raw_mpi4py_does_the_same_work_on_ordinary_arrays(findings):
    assert [key for each in findings for key, is_right in each["raw"].items() if not is_right] == []
    assert not findings[0]["mixed"]
