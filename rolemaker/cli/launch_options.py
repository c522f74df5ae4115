"""Reading the options of ``rolemaker launch`` from text, and their defaults from variables."""

import argparse
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from rolemaker._util import cpus, gpus
from rolemaker._util.text import is_count, split_list
from rolemaker.cli import torchrun
from rolemaker.cluster import torch
from rolemaker.errors import ConfigError
from rolemaker.launch.config import flag_of
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.plan import is_mere_label
from rolemaker.settings import variable


def process_count(text: str) -> int:
    if text in ("auto", "cpu"):
        return cpus.count()
    if text == "gpu":
        return gpus.count() or _refuse_without_gpus()
    if not is_count(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 'auto' or 'gpu'")
    return int(text)


def _refuse_without_gpus() -> NoReturn:
    listed = os.environ.get(gpus.VISIBLE)
    why = "NVIDIA's driver shows none" if listed is None else f"{gpus.VISIBLE} is {listed!r}"
    raise argparse.ArgumentTypeError(
        f"'gpu' starts one process for each GPU, but there is none: {why}. Give a number, or "
        f"list the GPUs in {gpus.VISIBLE}"
    )


def pairs(text: str) -> dict[str, str]:
    items = [item.partition("=") for item in split_list(text.replace(";", ","))]
    if not all(key and value for key, _, value in items):
        raise argparse.ArgumentTypeError("write key=value,key=value")
    return {key.strip(): value.strip() for key, _, value in items}


def _zero_or_one(text: str) -> bool:
    return bool(int(text))


_MEETING: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("nnodes", "master_addr", "local_addr"), str),
    **dict.fromkeys(("rdzv_backend", "rdzv_endpoint", "rdzv_id"), str),
    "node_rank": int,
    "master_port": int,
    "rdzv_conf": pairs,
    "standalone": _zero_or_one,
}
_READERS: dict[str, Callable[[str], Any]] = {
    **_MEETING,
    "nproc_per_node": process_count,
    "role": lambda text: text if is_mere_label(text) else torch.as_role(text),
    "max_restarts": int,
    "log_dir": str,
    "module": _zero_or_one,
    "no_python": _zero_or_one,
    **{
        name.replace("-", "_"): reader or _zero_or_one
        for name, (reader, _, _) in torchrun.OPTIONS.items()
    },
}


def defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that ``PET_<OPTION>`` variables set, as in torchrun. Kubeflow uses those."""
    if torch.TORCHRUN.was_run(os.environ):
        return {}  # the variables were meant for the launcher that started this one
    found = {}
    for option in _READERS.keys() - _replaced_by(given):
        name = f"PET_{option.upper()}"
        if text := variable(name):
            try:
                found[option] = _READERS[option](text)
            except (ValueError, argparse.ArgumentTypeError) as error:
                why = f" ({error})" if text == "gpu" else ""
                raise ConfigError(
                    f"{name} is {text!r:.80}, which {flag_of(option)} does not take{why}. "
                    "Correct or unset it."
                ) from None
    return found


def _replaced_by(given: Mapping[str, Any]) -> set[str]:
    """The options that the command line gives or overrules, whose variables are ignored."""
    replaced = set(given)
    if given.get("standalone") or given.get("nnodes") in ("1", "1:1"):
        replaced |= _MEETING.keys()
    if given.keys() & {"servers", "workers"}:
        replaced |= {"nproc_per_node", "role"}
    if "layout" in given:
        replaced.add("role")
    if "/" in given.get("rdzv_endpoint", ""):  # a URL or a path names its backend
        replaced.add("rdzv_backend")
    if "master_addr" in given:
        replaced |= {"rdzv_endpoint", "rdzv_backend"}
        if Endpoint.parse(given["master_addr"], need_port=False).port:
            replaced.add("master_port")
    return replaced
