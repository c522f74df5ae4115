"""``rolemaker bench``."""

import argparse
import importlib.util
import os
import re
import sys
import time
from pathlib import Path

from rolemaker import launch
from rolemaker._util.text import split_list
from rolemaker.bench import report, sweep
from rolemaker.bench.cases import COLLECTIVES
from rolemaker.bootstrap.connect import launch_info
from rolemaker.collectives.group import Group
from rolemaker.errors import ConfigError
from rolemaker.makers.auto import init
from rolemaker.makers.base import RoleMakerBase

_DTYPES = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64")
_LARGEST = 1 << 30


def _sizes(text: str) -> list[int]:
    sizes = []
    for item in split_list(text) or [""]:
        match = re.fullmatch(r"(\d{1,12}) ?([kmg]?)(?:i?b)?", item.lower())
        sizes.append(int(match[1]) << 10 * " kmg".index(match[2] or " ") if match else 0)
        if not 0 < sizes[-1] <= _LARGEST:
            raise argparse.ArgumentTypeError(f"{item!r} is not a size from 1 to 1G, such as 64K")
    return sizes


def _collectives(text: str) -> list[str]:
    names = {name.replace("_", ""): name for name in COLLECTIVES}
    chosen = [names.get(re.sub("[-_]", "", item)) for item in split_list(text.lower())]
    if not (chosen and all(chosen)):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(COLLECTIVES)}")
    return list(filter(None, chosen))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--nproc", type=int, metavar="N", help="start N ranks; not needed under a launcher")
    add(
        "--collectives", type=_collectives, default=COLLECTIVES, metavar="NAME,...", help="all five"
    )
    add("--sizes", type=_sizes, default="8,4K,64K,1M,16M", metavar="SIZE,...", help="%(default)s")
    add("--layout", help="the job's roles")
    add("--group", type=split_list, default=["all"], metavar="ROLE,...", help="or node; all")
    add("--dtype", choices=_DTYPES, default="float32")
    add("--op", choices=("sum", "prod", "min", "max", "mean"), default="sum")
    add("--transport", choices=("auto", "mpi"), default="auto")
    add("--seconds", type=float, default=0.1, help="to spend on each figure; %(default)s")
    add("--no-gloo", action="store_true", help="leave out torch's Gloo, even if it is installed")
    for name in ("json", "csv"):
        add(f"--{name}", nargs="?", const="-", metavar="FILE", help="write this; no FILE: print it")
    add("--plot", metavar="FILE", help="draw time against size; needs matplotlib")


def run(options: argparse.Namespace) -> int:
    _check(options)
    info = launch_info()
    if options.nproc is not None and info is None:
        command = ["rolemaker", "bench", *options.arguments]
        shown = {"ROLEMAKER_BENCH_PROGRESS": "1"} if sys.stderr.isatty() else {}
        config = launch.LaunchConfig(
            command, module=True, nproc_per_node=options.nproc, prefix=False, env=shown
        )
        return launch.run(config)
    try:
        with init(options.layout, transport=options.transport, warn_after=float("inf")) as job:
            if options.nproc not in (None, job.size):
                raise ConfigError(
                    f"-n is {options.nproc}, but the launcher started {job.size}. Drop it."
                )
            group = job.group(*options.group)
            if job.node is group and group.size < job.size:
                return _sweep(job, group, options) if 0 in group.members else 0
            if not group.size:
                raise ConfigError(f"{group.name} is empty. Choose another --group or --layout.")
            return _sweep(job, group, options) if group.is_member else 0
    except ConfigError:
        if info and info.rank:  # every rank likely has it, and the first one's ends the job
            time.sleep(3)
        raise


def _check(options: argparse.Namespace) -> None:
    if not 0 < options.seconds <= 3600:
        raise ConfigError(f"--seconds is {options.seconds}. Give a time above 0, up to 3600.")
    if options.op == "mean" and "int" in options.dtype:
        raise ConfigError("A mean of integers changes the dtype. Choose a float --dtype.")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib. Run 'pip install matplotlib'.")
    if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot is {options.plot!r}. End the name in .png, .svg or .pdf.")
    for path in {options.json, options.csv, options.plot} - {None, "-"}:
        if os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK):
            raise ConfigError(f"{path} cannot be written. Name a file in a folder that exists.")


def _sweep(job: RoleMakerBase, group: Group, options: argparse.Namespace) -> int:
    is_first = group.rank == 0
    shows_table = is_first and "-" not in (options.json, options.csv)
    shows_progress = is_first and (sys.stderr.isatty() or "ROLEMAKER_BENCH_PROGRESS" in os.environ)
    facts = sweep.describe(job, group) | {"dtype": options.dtype, "op": options.op}
    if shows_table:
        print(report.header(facts), flush=True)
    rows: list[sweep.Row] = []
    points = sweep.points(options.collectives, options.sizes)
    with sweep.gloo_over(job, group, not options.no_gloo) as gloo:
        for at, (name, size) in enumerate(points):
            if shows_progress:
                print(
                    f"[{at + 1}/{len(points)}] {name} {size}\r", end="", file=sys.stderr, flush=True
                )
            rows.append(
                sweep.measure(group, name, size, options.dtype, options.op, options.seconds, gloo)
            )
            if shows_progress:
                print("\x1b[K", end="", file=sys.stderr, flush=True)
            if shows_table:
                is_new = at == 0 or points[at - 1][0] != name
                print(*[report.titles(name)] * is_new, report.line(rows[-1]), sep="\n", flush=True)
    for path, render in ((options.json, report.as_json), (options.csv, report.as_csv)):
        if is_first and path:
            (sys.stdout.write if path == "-" else Path(path).write_text)(render(facts, rows))
    if is_first and options.plot:
        report.plot(facts, rows, options.plot)
    return int(is_first and any(row["wrong"] for row in rows))
