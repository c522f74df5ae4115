"""The parts of ``rolemaker bench`` that need no job."""

import csv
import importlib.util
import io
import json
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support import need

from rolemaker import launch
from rolemaker.bench import checks, groups, noise, plot, report, sizes, timing
from rolemaker.cli.main import main
from rolemaker.roles.layout import Place
from rolemaker.roles.plan import Plan

K, M = 1 << 10, 1 << 20
ALONE = SimpleNamespace(barrier=lambda: None, all_gather=lambda x: [x])


def row(size=8, time=1.0, **others):
    times = ("time", "min", "mean", "max", "median", "p99", "mpi4py", "gloo", "copy")
    numbers = {f"{key}_us": time for key in times} | {"algbw_gbs": time, "busbw_gbs": time}
    numbers |= {"mpi4py_ratio": time, "gloo_ratio": time, "wrong": 0}
    return {"collective": "all_reduce", "bytes": size} | numbers | others


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8, 100 KiB,1mb", [8, 100 * K, M]),
        ("8:64:x2", [8, 16, 32, 64]),
        ("1K:5K", [K, 2 * K, 4 * K]),
        ("1:4:X1.5,7", [1, 2, 3, 7]),
        ("1M:3M:+1M", [M, 2 * M, 3 * M]),
    ],
)
def test_sizes_and_ranges(text, expected):
    assert sizes.parse(text) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sizes 9T", "'9T' is not a size"),
        ("--sizes 0:8", "'0' is not a size"),
        ("--sizes 8:64:2", "is not a range"),
        ("--sizes 64:8", "does not rise"),
        ("--sizes 8:64:x1", "does not rise"),
        ("--sizes 1:1G:+1", "over 1000 sizes"),
        ("--sizes 1G", "all_gather of 1 GiB needs over 6 GiB"),
        ("--collectives reduce,sum", "'sum' is unknown"),
        ("--iterations 0", "'0' is not a whole number"),
        ("--seconds nan", "--seconds is nan"),
        ("--op mean --dtype int8", "A mean of integers"),
        ("--csv absent/rows", "absent/rows cannot be written"),
        ("--csv rows --json ./rows", "the same file"),
        ("--layout server:5", "needs 5 processes"),
        ("--group server", "--group server is empty"),
        ("--split rows", "'rows' is not 'role', 'node' or a number"),
        ("--split 3", "only 2 ranks"),
        ("--split 2 --collectives latency", "need two ranks"),
    ],
)
def test_bad_options_start_no_job(arguments, message, monkeypatch, capsys, in_tmp_path):
    monkeypatch.setattr(launch, "run", lambda config: pytest.fail("a job was started"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5 << 30))
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["bench", "-n", "2", *arguments.split()]))
    assert message in capsys.readouterr().err


def test_subgroups():
    plan, places = Plan(["server", "worker", "worker", "worker"]), [*map(Place, "abba")]
    by_count = groups.subgroups(range(4), 2, plan, places)
    assert by_count == ["group 0", "group 0", "group 1", "group 1"]
    assert groups.subgroups([3, 1, 0], "node", plan, places) == ["node 0", "node 1", "node 0"]


def test_batches_take_turns_and_have_the_length_asked_for():
    made = []
    calls = {
        "a": timing.Statement("note('a')", {"note": made.append}),
        "b": lambda: made.append("b"),
    }
    timing.interleaved(ALONE, calls, 1.0, iterations=3, warmup=2)
    assert "".join(made) == "aabb" + "aaabbb" * 5


def test_one_disturbed_batch_changes_neither_the_time_nor_its_spread():
    measured = timing.Timing(np.array([[4, 5, 90, 1, 1], [1, 1, 1, 3, 2]]), 1)
    assert (measured.typical, measured.spread) == (4, 0.5)


def test_a_check_reaches_the_end_of_a_long_result():
    pattern, values = checks.to_move(1, 200_001), np.empty(200_001, np.float16)
    pattern.fill(values)
    assert np.array_equal(values, (np.arange(200_001) + 13) % 97)
    values[-1] = np.nan
    assert checks.count_wrong(values, [pattern]) == 1
    assert checks.count_wrong(values[:-1], [pattern]) == 200_001


def test_the_noise_warning():
    steady, unsteady = row(spread=0.1), row(spread=0.3)
    assert noise.warning([steady] * 3 + [unsteady], load=0.05) is None
    assert "in 2 of 4 rows" in noise.warning([steady, unsteady] * 2, load=0.0)
    assert "took 40% of the cores" in noise.warning([steady], load=0.4)


def test_the_load_of_other_processes_leaves_out_our_own(monkeypatch):
    clocks = {"monotonic": iter([0, 10]).__next__, "process_time": iter([0, 12]).__next__}
    monkeypatch.setattr(noise, "time", SimpleNamespace(**clocks))
    monkeypatch.setattr(noise, "_busy_seconds", iter([{0: 1, 1: 1}, {0: 11, 1: 8}]).__next__)
    monkeypatch.setattr(noise.Allowance, "own", lambda: noise.Allowance(frozenset([0, 1])))
    monkeypatch.setattr(noise, "context_of", lambda group: SimpleNamespace(places=[Place()]))
    assert noise.LoadMeter(SimpleNamespace(**vars(ALONE), rank=0, members=[0])).read() == 0.25


@pytest.mark.parametrize("value", [0.3, 99.999, 12345678.0])
def test_the_tables_columns_never_run_together(value):
    line = report.line(row(1 << 30, value, wrong=1 << 30))
    assert (len(line), len(line.split())) == (100, 13)


def test_the_table_has_a_block_for_each_subgroup_and_a_limit_only_for_large_sizes():
    table = report.Table()
    shown = [
        table.add([row(size, subgroup=name) for name in "ab"], is_last=size == M) for size in (8, M)
    ]
    lines = [line.split() for line in "\n".join(shown).splitlines() if line and "bytes" not in line]
    block = [("8", "-"), (str(M), "1.00")]
    assert [(line[0], line[-1]) for line in lines] == [("#", "a"), *block, ("#", "b"), *block]


def test_text_stays_text_in_csv():
    text = report.as_csv({"placement": '=cmd|"x",\n1', "memory_gib": -1.0}, [row()])
    (found,) = csv.DictReader(io.StringIO(text))
    assert (found["placement"], found["memory_gib"]) == ('\'=cmd|"x", 1', "-1.0")


def compared(folder, a, b):
    for name, content in (("a", a), ("b", b)):
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return main(["bench", "compare", str(folder / "a"), str(folder / "b")])


def test_compare(tmp_path, capsys):
    a = {"library": "MPICH", "op": "sum", "rows": [row(size, 4.0) for size in range(1, 6)]}
    rows = [row(1, 1.0), row(2, 8.0), row(3, 2.0, spread=1.5), row(4, 1.0, wrong=2)]
    assert compared(tmp_path, a, a | {"library": "Open MPI", "noise": "loud", "rows": rows}) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line] == [
        "# library: a: MPICH",
        "# b: Open MPI",
        "# noise: a: -",
        "# b: loud",
        "# all_reduce",
        "bytes a, µs b, µs a / b",
        "1 4.00 1.00 4.00 b is faster",
        "2 4.00 8.00 0.50 b is slower",
        "3 4.00 2.00 2.00",
        "4 4.00 1.00 4.00 wrong values in b",
        "# b is 2.00 times as fast as a (geometric mean of 4).",
        "# The times of b were noisy, so measure again to be sure.",
        "# Left out: 1 row that only a has.",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bytes,time_us", "b is not JSON"),
        ([1], "b has no valid rows"),
        ({"rows": [row(time=0)]}, "b has no valid rows"),
        ({"rows": [row(spread=None)]}, "b has no valid rows"),
        ({"rows": [row(size=9)]}, "no call and size in common"),
    ],
)
def test_compare_refuses(tmp_path, capsys, content, message):
    assert compared(tmp_path, {"rows": [row()]}, content) == 2
    assert message in capsys.readouterr().err


def test_the_plot_has_binary_ticks_and_its_legend_clear_of_the_data():
    need(importlib.util.find_spec("matplotlib"), "matplotlib")
    facts = dict.fromkeys(("library", "placement", "transport", "dtype"), r"$\x$")
    figure = plot.draw(facts, [row(0, collective="barrier"), row(K), row(M)])
    figure.savefig(io.BytesIO())
    _, bandwidths = figure.axes
    assert {"4 KiB", "256 KiB"} <= {tick.get_text() for tick in bandwidths.get_xticklabels()}
    legend = figure.legends[0].get_window_extent()
    assert not any(legend.overlaps(axes.get_tightbbox()) for axes in figure.axes)
