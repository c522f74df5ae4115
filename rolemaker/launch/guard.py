"""A small process that ends the children if the launcher is killed before it can."""

import shutil
import subprocess
import sys

# The guard waits for its stdin to close, and imports rolemaker only then, so that it starts fast.
_PROGRAM = (
    "import sys; sys.stdin.buffer.read(); sys.path[:] = sys.argv[4:]; "
    "from rolemaker.launch.guard import clear_up; clear_up(*sys.argv[1:4])"
)


class Guard:
    def __init__(self, mark: str, grace: float, folder: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM, mark, str(grace), folder, *_search_path()],
            stdin=subprocess.PIPE,  # closes when the launcher exits
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def _search_path() -> list[str]:
    return [__file__.rsplit("/", 3)[0], *filter(None, sys.path)]


def clear_up(mark: str, grace: str, folder: str) -> None:
    from rolemaker._util import descendants

    descendants.end(lambda: descendants.find([mark]), float(grace))
    shutil.rmtree(folder, ignore_errors=True)
