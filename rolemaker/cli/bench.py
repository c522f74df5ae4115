"""``rolemaker bench``."""

import argparse
import importlib.util
import os
import re
import shlex
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from rolemaker import launch
from rolemaker._util.text import is_count, split_list
from rolemaker.bench import cases, compare, groups, plot, report, session, sizes, sweep
from rolemaker.bench.options import COLLECTIVES, POINT_TO_POINT, Options
from rolemaker.bench.timing import BATCHES
from rolemaker.bootstrap.connect import launch_info
from rolemaker.collectives.group import Group
from rolemaker.errors import ConfigError
from rolemaker.makers.auto import init
from rolemaker.makers.base import RoleMakerBase
from rolemaker.roles.layout import Layout, Place
from rolemaker.roles.plan import role_name
from rolemaker.settings import LAYOUT, variable

_CALLS = (*COLLECTIVES, *POINT_TO_POINT)
_USUAL_CALLS = "barrier, all_reduce, all_gather, broadcast, reduce_scatter"
_DTYPES = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64")


def _sizes(text: str) -> list[int]:
    try:
        return sizes.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _calls(text: str) -> list[str]:
    names = {name.replace("_", ""): [name] for name in _CALLS} | {"all": list(_CALLS)}
    chosen = []
    for item in split_list(text.lower()) or [""]:
        if not (found := names.get(re.sub("[-_]", "", item))):
            raise argparse.ArgumentTypeError(
                f"{item!r} is unknown; choose from {', '.join(_CALLS)}, or all"
            )
        chosen += found
    return chosen


def _count(text: str) -> int:
    if not (is_count(text) and 0 < int(text) <= 10**9):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to a billion")
    return int(text)


def _split(text: str) -> int | str:
    if text in ("role", "node"):
        return text
    if not (is_count(text) and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not 'role', 'node' or a number of groups")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n N] [options]\n       %(prog)s compare A.json B.json"
    _add_calls(parser.add_argument_group("what to time"))
    _add_ranks(parser.add_argument_group("which ranks"))
    _add_timing(parser.add_argument_group("for how long"))
    _add_output(parser.add_argument_group("output"))
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", prog=parser.prog
    )
    summary = "show two files from --json side by side"
    comparing = commands.add_parser("compare", help=summary, description=summary)
    comparing.add_argument("a", metavar="A.json", help="the run to compare against")
    comparing.add_argument("b", metavar="B.json", help="the new run")


def _add_calls(section: argparse._ArgumentGroup) -> None:
    add = section.add_argument
    add(
        "--collectives",
        type=_calls,
        default=_USUAL_CALLS,
        metavar="NAME,...",
        help=f"any of {', '.join(COLLECTIVES)}; latency and bandwidth, between two ranks; or all "
        "(default: %(default)s)",
    )
    add(
        "--sizes",
        type=_sizes,
        default="8,4K,64K,1M,16M",
        metavar="SIZE,...",
        help="bytes in a rank's input: sizes, or ranges such as 8:64M:x2 and 1M:8M:+1M "
        "(default: %(default)s)",
    )
    add(
        "--dtype",
        choices=_DTYPES,
        default="float32",
        metavar="DTYPE",
        help=f"one of {', '.join(_DTYPES)} (default: %(default)s)",
    )
    add(
        "--op",
        choices=("sum", "prod", "min", "max", "mean"),
        default="sum",
        help="the reductions' operation (default: %(default)s)",
    )
    add(
        "--arrays",
        choices=("numpy", "shared", "torch"),
        default="numpy",
        help="pass ordinary NumPy arrays, arrays from group.empty, or torch tensors "
        "(default: %(default)s)",
    )
    add(
        "--out",
        choices=("separate", "in-place", "none"),
        default="separate",
        help="what to pass as out=: a separate array, the input (all_reduce and all_reduce_many "
        "only), or nothing, so that each call allocates its result (default: %(default)s)",
    )
    add(
        "--transport",
        choices=("auto", "mpi"),
        default="auto",
        help="mpi turns rolemaker's shared memory off (default: %(default)s)",
    )
    add("--no-gloo", action="store_true", help="do not time torch's Gloo, even if it is installed")


def _add_ranks(section: argparse._ArgumentGroup) -> None:
    add = section.add_argument
    add("-n", "--nproc", type=_count, metavar="N", help="start N ranks; not needed under mpirun")
    add("--layout", help="the job's roles, such as server:2,worker:* (default: all are workers)")
    add(
        "--group",
        type=split_list,
        default=["all"],
        metavar="ROLE,...",
        help="time one group: the ranks of these roles, or 'node' for those on the first host "
        "(default: all)",
    )
    add(
        "--split",
        type=_split,
        metavar="{N,role,node}",
        help="split --group into N groups, or one for each role or host, and time all at once",
    )


def _add_timing(section: argparse._ArgumentGroup) -> None:
    add = section.add_argument
    add(
        "--seconds",
        type=float,
        default=0.1,
        help="seconds to spend on each measurement (default: %(default)s)",
    )
    add(
        "--iterations",
        type=_count,
        metavar="N",
        help=f"make N calls in each of a measurement's {BATCHES} batches, however long they take",
    )
    add(
        "--warmup",
        type=_count,
        default=3,
        metavar="N",
        help="untimed calls before each measurement (default: %(default)s)",
    )


def _add_output(section: argparse._ArgumentGroup) -> None:
    for name in ("json", "csv"):
        section.add_argument(
            f"--{name}",
            nargs="?",
            const="-",
            metavar="FILE",
            help=f"write the results as {name.upper()}; without FILE, print that "
            "instead of the table",
        )
    section.add_argument(
        "--plot",
        metavar="FILE",
        help="draw time and bandwidth against size, as .png, .svg or .pdf; needs matplotlib",
    )


def run(options: argparse.Namespace) -> int:
    if options.command == "compare":
        print(compare.table(compare.load(options.a), compare.load(options.b)))
        return 0
    _check(options)
    info = launch_info()
    if options.nproc is not None and info is None:
        _check_ranks(options)
        command = ["rolemaker", "bench", *options.arguments]
        shown = {session.SHOW_PROGRESS: "1"} if sys.stderr.isatty() else {}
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
        if info and info.rank:  # let rank 0 report the same error first, and end the job
            time.sleep(3)
        raise


def _check(options: argparse.Namespace) -> None:
    if not 0 < options.seconds <= 3600:
        raise ConfigError(f"--seconds is {options.seconds}. Give a time above 0, up to 3600.")
    if options.op == "mean" and "int" in options.dtype:
        raise ConfigError("A mean of integers changes the dtype. Choose a float --dtype.")
    if options.arrays == "torch" and not importlib.util.find_spec("torch"):
        raise ConfigError("--arrays torch needs torch. Run 'pip install torch'.")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib. Run 'pip install matplotlib'.")
    if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot is {options.plot!r}. End the name in .png, .svg or .pdf.")
    paths = [path for path in (options.json, options.csv, options.plot) if path and path != "-"]
    for path in paths:
        folder = Path(path).parent
        writable = path if os.path.exists(path) else folder
        if os.path.isdir(path) or not (folder.is_dir() and os.access(writable, os.W_OK)):
            raise ConfigError(f"{path} cannot be written. Name a file in a folder that exists.")
    if len({*map(os.path.abspath, paths)}) < len(paths):
        raise ConfigError("--json, --csv and --plot name the same file. Give each its own.")


def _check_ranks(options: argparse.Namespace) -> None:
    """Raise the errors that the ranks of ``-n`` would run into, before starting them."""
    places = [Place()] * options.nproc
    plan = Layout.parse(variable(LAYOUT) or options.layout).plan(places)
    members = list(range(options.nproc))
    if options.group not in (["all"], ["world"], ["node"]):
        roles = dict.fromkeys(map(role_name, options.group))
        members = [rank for role in roles for rank in plan.ranks(role)]
        if not members:
            raise ConfigError(
                f"--group {','.join(options.group)} is empty: the job has {plan.summary()}. "
                "Choose another --group or --layout."
            )
    subgroups = groups.subgroups(members, options.split, plan, places)
    groups.check_pairs(options.collectives, subgroups)
    available = psutil.virtual_memory().available
    for name, size in sweep.points(options.collectives, [max(options.sizes)]):
        needed = sum(cases.least_memory(name, n, size) for n in Counter(subgroups).values())
        if needed > available:
            raise ConfigError(
                f"{name} of {sizes.name(size)} needs over {sizes.name(needed)} of memory, and "
                f"{sizes.name(available)} is free. Choose smaller --sizes, or fewer ranks."
            )


def _sweep(job: RoleMakerBase, group: Group, options: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(options).items() if name in Options._fields}
    facts, rows = session.run(
        job,
        group,
        sweep.points(options.collectives, options.sizes),
        Options(**given),
        split=options.split,
        with_gloo=not options.no_gloo,
        shows_table="-" not in (options.json, options.csv),
        command=_printable(shlex.join(["rolemaker", "bench", *options.arguments])),
    )
    if group.rank != 0:
        return 0
    for path, render in ((options.json, report.as_json), (options.csv, report.as_csv)):
        if path == "-":
            sys.stdout.write(render(facts, rows))
        elif path:
            Path(path).write_text(render(facts, rows), encoding="utf-8")
    if options.plot:
        plot.draw(facts, rows).savefig(options.plot)
    return int(any(row["wrong"] for row in rows))


def _printable(text: str) -> str:
    """Escape what is not UTF-8, as a file's name may be."""
    return text.encode(errors="backslashreplace").decode()
