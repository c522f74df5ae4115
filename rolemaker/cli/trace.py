"""``rolemaker trace``."""

import argparse
from pathlib import Path

from rolemaker.profiling import chrome_trace, timeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="as ROLEMAKER_TRACE wrote it")
    parser.add_argument(
        "--plot", type=Path, metavar="PNG", help="also draw the timeline here (needs matplotlib)"
    )
    parser.add_argument(
        "--between",
        type=float,
        nargs=2,
        metavar=("START", "STOP"),
        help="draw only this part, in seconds from connecting (default: all)",
    )


def run(options: argparse.Namespace) -> int:
    events, summary = chrome_trace.read(options.file)
    print(summary)
    if options.plot:
        timeline.save(options.plot, events, options.between)
    return 0
