"""How many GPUs this process may use, found without starting CUDA."""

import ctypes
import functools
import os
from collections.abc import Mapping

from rolemaker._util.text import is_count

VISIBLE = "CUDA_VISIBLE_DEVICES"


def count(env: Mapping[str, str] = os.environ) -> int:
    """The number of visible GPUs. As in CUDA, the list in ``CUDA_VISIBLE_DEVICES`` ends at the
    first entry that names no GPU."""
    installed, listed = _installed(), env.get(VISIBLE)
    if listed is None or listed == "all":
        return installed or 0
    seen: set[str] = set()
    for name in map(str.strip, listed.split(",")):
        is_index = is_count(name) and (installed is None or int(name) < installed)
        if not (is_index or name.startswith(("GPU-", "MIG-"))):
            break
        if name in seen:  # CUDA shows no GPU if one is listed twice
            return 0
        seen.add(name)
    return len(seen)


@functools.cache
def _installed() -> int | None:
    """The number of GPUs by NVIDIA's management library, or None if it cannot be asked."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    found = ctypes.c_uint()
    has_failed = nvml.nvmlDeviceGetCount_v2(ctypes.byref(found))
    nvml.nvmlShutdown()
    return None if has_failed else found.value
