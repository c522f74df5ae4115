"""The compiled core, where it could be built. Its source is in ``csrc/``."""

import importlib
import os
from typing import Any

SWITCH = "ROLEMAKER_NO_EXTENSION"

core: Any = None
absence = f"{SWITCH} is set"  # why ``core`` is None, if it is

if os.environ.get(SWITCH, "").strip() in ("", "0"):
    try:
        core = importlib.import_module("rolemaker._core")
    except ImportError as error:
        absence = str(error)
