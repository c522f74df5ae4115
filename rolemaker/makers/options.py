"""The keywords that role makers pass on to their bases. Only type checkers read this."""

import os
from typing import TypedDict

from rolemaker.makers.base import OnFailure, Transport
from rolemaker.roles.layout import LayoutSpec


class CommonOptions(TypedDict, total=False):
    timeout: float | None
    join_timeout: float | None
    transport: Transport
    warn_after: float | None
    on_failure: OnFailure | None
    trace: str | os.PathLike[str] | None


class BaseOptions(CommonOptions, total=False):
    rendezvous: str | None


class EnvOptions(BaseOptions, total=False):
    source: str | None
    layout: LayoutSpec


class PaddleCloudOptions(EnvOptions, total=False):
    is_collective: bool
