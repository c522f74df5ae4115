"""Count the bytes and lines of files: mpirun -n 8 python examples/job.py [FILE_OR_FOLDER ...]

With no arguments it counts the sources of this Python's standard library.
"""

import sys
import sysconfig
from pathlib import Path

import rolemaker


def find_files(names: list[str]) -> list[Path]:
    if not names:
        sources = Path(sysconfig.get_path("stdlib")).rglob("*.py")
        return sorted(path for path in sources if "site-packages" not in path.parts)
    files = []
    for path in map(Path, names):
        files += sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return files


def count(files: list[Path]) -> list[int]:
    size = lines = 0
    for path in files:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size += len(chunk)
                lines += chunk.count(b"\n")
    return [len(files), size, lines]


with rolemaker.init("symmetric") as job:
    totals = None
    if job.is_worker():
        files = job.workers.broadcast(find_files(sys.argv[1:]) if job.is_first_worker() else None)
        totals = job.workers.all_reduce(count(job.workers.shard(files)))
    totals = job.world.broadcast(totals, root=job.world.rank_of("worker", 0))

    if job.rank == 0:  # server 0, or the only worker when run alone
        print(job.plan)
        print("{} files, {} bytes, {} lines".format(*totals))
