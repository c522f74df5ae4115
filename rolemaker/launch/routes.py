"""Where each stream of a child goes: by our options, and by torchrun's ``--tee`` and its kin."""

import os
import re
import string
import tempfile
from pathlib import Path
from typing import NamedTuple

from rolemaker._util.text import is_count
from rolemaker.launch.config import LaunchConfig, label_of, streams_of
from rolemaker.launch.console import Console

_NAMES = {1: "stdout", 2: "stderr"}  # each descriptor is also its bit in --tee and --redirects


class Route(NamedTuple):
    prefix: bytes | None  # on the console; None if the stream is not shown
    files: list[Path]
    wanted: re.Pattern[bytes] | None = None  # lines that match are also copied, with their prefix
    copies: Path | None = None


class Router:
    """One for each launch, since all its attempts share a folder."""

    def __init__(self, config: LaunchConfig, console: Console) -> None:
        self._config, self._console = config, console
        self._run_folder: Path | None = None

    def log_file(self, rank: int) -> Path | None:
        folder = self._config.log_dir
        return Path(folder, f"workerlog.{rank}").absolute() if folder else None

    def depends_on_role(self, rank: int) -> bool:
        """Whether only its role can tell if this rank is shown."""
        wanted = {str(item) for item in self._config.show or ()}
        is_known = str(rank) in wanted or rank == self._config.stdin
        return not (is_known or all(map(is_count, wanted)))

    def routes(self, rank: int, local_rank: int, label: str, attempt: int) -> dict[int, Route]:
        """By descriptor. ``label`` is such as "worker 2", or "rank 5" while no role is known."""
        config, role = self._config, label.split(" ")[0]
        wanted = {str(item).lower() for item in config.show or ()}
        is_shown = config.show is None or bool(wanted & {str(rank), role})
        is_shown |= role == "rank" and self.depends_on_role(rank)  # it may never take a role
        is_shown &= local_rank in (config.local_ranks_filter or [local_rank])
        is_shown |= rank == config.stdin
        teed = streams_of(config, "tee", local_rank)
        redirected = streams_of(config, "redirects", local_rank)
        routes = {}
        for descriptor, name in _NAMES.items():
            prefix = self._console.prefix(descriptor, label if config.prefix else "", rank)
            route = Route(prefix, [path] if (path := self.log_file(rank)) else [])
            if descriptor & (teed | redirected):
                folder = self._attempt_folder(attempt)
                route.files.append(folder / str(local_rank) / f"{name}.log")
                route = route._replace(prefix=None)
            if descriptor & teed:
                route = route._replace(prefix=self._torchruns_prefix(rank, local_rank))
                if filters := getattr(config, f"duplicate_{name}_filters"):
                    pattern = re.compile(b"|".join(re.escape(os.fsencode(f)) for f in filters))
                    route = route._replace(wanted=pattern, copies=folder / f"filtered_{name}.log")
            routes[descriptor] = route if is_shown else Route(None, route.files)
        return routes

    def _attempt_folder(self, attempt: int) -> Path:
        if self._run_folder is None:
            base = self._config.log_dir or tempfile.mkdtemp(prefix="torchelastic_")
            os.makedirs(base, exist_ok=True)
            name = self._config.rdzv_id.replace("/", "_")
            self._run_folder = Path(tempfile.mkdtemp(prefix=f"{name}_", dir=base)).absolute()
            if not self._config.log_dir:
                self._console.say(f"the logs are in {self._run_folder}")
        return self._run_folder / f"attempt_{attempt}"

    def _torchruns_prefix(self, rank: int, local_rank: int) -> bytes:
        config = self._config
        template = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        text = string.Template(template or "[${role_name}${local_rank}]:").safe_substitute(
            role_name=label_of(config), rank=rank, local_rank=local_rank
        )
        return os.fsencode(text) if config.prefix else b""
