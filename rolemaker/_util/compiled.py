"""The compiled core, where it could be built. Its source is in ``csrc/``."""

import importlib
import os
from typing import Any

SWITCH = "ROLEMAKER_NO_EXTENSION"

core: Any = None
absence = ""  # why it could not be imported
is_switched_off = os.environ.get(SWITCH, "").strip() not in ("", "0")

if not is_switched_off:
    try:
        core = importlib.import_module("rolemaker._core")
    except ImportError as error:
        absence = str(error)
