"""Choosing which launcher's variables describe this process.

If any variable says that the process is one of several, it never silently runs as a job of one.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from rolemaker._util import plugins
from rolemaker.cluster import dmlc, mpirun, own, paddle, slurm, tensorflow, torch
from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.source import Source
from rolemaker.errors import ConfigError
from rolemaker.settings import LAUNCHER, variable

ENTRY_POINTS = "rolemaker.launchers"

# Children inherit an outer launcher's variables, so launchers that run inside others come first.
_BEFORE_PLUGINS = (
    *(own.SOURCE, paddle.SOURCE, tensorflow.SOURCE, dmlc.SOURCE),
    *(torch.TORCHRUN, mpirun.SOURCE),
)
_AFTER_PLUGINS = (torch.BARE, slurm.SOURCE)  # many launchers set these variables
BUILT_IN = {source.name: source for source in _BEFORE_PLUGINS + _AFTER_PLUGINS}
_NO_LAUNCHER = Source("none", lambda env: None)


def detect(env: Mapping[str, str], source: str | None = None) -> LaunchInfo | None:
    """What the innermost launcher says in ``env``, or None for a process started alone.

    ``source``, or else ``ROLEMAKER_LAUNCHER``, names the one source to use; "none" means alone.
    """
    if chosen := _chosen(env, source):
        info = _read(chosen, env)
        if info is None and chosen is not _NO_LAUNCHER:
            raise ConfigError(
                f"The source {chosen.name!r} was chosen, but none of its variables is set. "
                "Start the job with that launcher, or drop the choice."
            )
        return info
    info = first_in_order(env)
    if info and info.is_outsider:
        return info
    if info is None or info.size == 1:
        return _unless_one_of_several(info, env)
    if source_of(info).is_set_per_host:
        inner = next(_several(_launchers_inside_host(env), env), None)
        # If the sizes agree, the inner launcher started the very processes that the platform
        # describes. It may have started one more: an evaluator or a scheduler.
        if inner and (inner.size or 0) - (info.size or 0) not in (0, 1):
            return inner
    return info


def first_in_order(env: Mapping[str, str]) -> LaunchInfo | None:
    """What the first source that recognises ``env`` says, with no check against the others."""
    return next(filter(None, (_read(each, env) for each in _in_order())), None)


def source_of(info: LaunchInfo) -> Source:
    """The source that gave ``info``. A plugin has no variables or traits that we know of."""
    return BUILT_IN.get(info.source) or _NO_LAUNCHER._replace(name=info.source)


def sign_of_several(env: Mapping[str, str]) -> str | None:
    """The evidence that this process is one of several, such as ``RANK=3``, or None."""
    with contextlib.suppress(ConfigError):
        if info := next(_several(_in_order(), env), None):
            return _sign_in(info, env)
    return _stray_sign(env)


def advice(env: Mapping[str, str]) -> str:
    """Sentences to add to an error about the MPI world, from the launchers that are present."""
    present = (each for each in BUILT_IN.values() if any(variable(n, env) for n in each.sizes))
    return "".join(f" {source.advice}" for source in present if source.advice)


def without_identity(env: Mapping[str, str]) -> dict[str, str]:
    """``env`` without the launchers' variables about this process, for a job that it starts."""
    sources = BUILT_IN.values()
    return {name: env[name] for name in env if not any(each.owns(name) for each in sources)}


def _unless_one_of_several(one: LaunchInfo | None, env: Mapping[str, str]) -> LaunchInfo | None:
    """Check the finding that this process is alone: ``one`` is None, or a job of size 1.

    Returns ``one`` if nothing contradicts it. Otherwise follows the source that does, or raises.
    """
    was_asked_for = one is not None and source_of(one).was_run(env)
    other = next(_several(_in_order(), env), None) if one else None
    if one and other:
        # If a script set the other variables itself, it runs inside the launcher, so they win.
        if not was_asked_for or other.source == one.source or source_of(other).is_set_by_scripts:
            return other
        raise ConfigError(
            f"The launcher ({one.source}) was told to start one process, but "
            f"{_sign_in(other, env)} says that this process is one of several. For one job, give "
            f"the launcher all the nodes, or drop it. To follow {other.source}, set "
            f"ROLEMAKER_LAUNCHER={other.source}; to run alone, ROLEMAKER_LAUNCHER={one.source}."
        )
    if not was_asked_for and (sign := _stray_sign(env)):
        raise ConfigError(
            f"{sign} says that this process is one of several, but no launcher has given it a "
            "place among them. Start it with one, such as 'rolemaker launch'. To run it alone, "
            "set ROLEMAKER_LAUNCHER=none."
        )
    return one


def _several(sources: Iterable[Source], env: Mapping[str, str]) -> Iterator[LaunchInfo]:
    """The results of those ``sources`` by which this process is one of several."""
    for source in sources:
        sign = source.sign_of_several(env)
        try:
            info = _read(source, env)
        except ConfigError:
            if sign:
                raise
            continue  # stray variables of a launcher that is not in use
        if info and ((info.size or 0) > 1 or (sign and source.brings_mpi_world)):
            yield info


def _sign_in(info: LaunchInfo, env: Mapping[str, str]) -> str:
    return source_of(info).sign_of_several(env) or f"{info.source}'s size of {info.size}"


def _stray_sign(env: Mapping[str, str]) -> str | None:
    """``NAME=value`` of a variable that implies other processes, even if no source can use it."""
    for source in BUILT_IN.values():
        if sign := source.sign_of_several(env):
            return sign
        for name in source.node_counts:
            if variable(name, env) not in (None, "1", "1:1"):
                return f"{name}={variable(name, env)}"
    return None


def _launchers_inside_host(env: Mapping[str, str]) -> list[Source]:
    """The launchers whose command was run here, as inside a platform's pod.

    MPI launchers are left out: they often start the very processes that the platform describes.
    """
    return [each for each in BUILT_IN.values() if each.was_run(env) and not each.brings_mpi_world]


def _read(source: Source, env: Mapping[str, str]) -> LaunchInfo | None:
    info = source.read(env)
    if info is None:
        return None
    if not isinstance(info, LaunchInfo):
        raise ConfigError(f"The source {source.name!r} gave {info!r}. Return a LaunchInfo or None.")
    return dataclasses.replace(info, source=source.name)


def _in_order() -> Iterator[Source]:
    yield from _BEFORE_PLUGINS
    for name in plugins.names(ENTRY_POINTS):
        try:
            yield Source(name, plugins.load(ENTRY_POINTS, name))
        except ConfigError as error:
            plugins.warn_skipped(error)
    yield from _AFTER_PLUGINS


def _chosen(env: Mapping[str, str], given: str | None) -> Source | None:
    name = (given or variable(LAUNCHER, env) or "").lower()
    known = BUILT_IN | {_NO_LAUNCHER.name: _NO_LAUNCHER}
    if not name or name in known:
        return known.get(name)
    return Source(name, plugins.load(ENTRY_POINTS, name, known))
