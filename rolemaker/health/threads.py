"""Finding the threads that could still end a wait, and so break an apparent deadlock.

In doubt a thread counts as active: a false deadlock would end a healthy job.
"""

import contextlib
import queue
import sys
import threading
import time
from pathlib import Path
from types import FrameType

from rolemaker.health import bytecode, frames

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_POOL_HANDLERS = ("_handle_workers", "_handle_tasks", "_handle_results")
_TIME_TO_RUN = 0.025  # some kernels count CPU time in ticks of 10 ms

_asleep: dict[int, int] = {}  # the threads last found asleep, with their CPU times


def active_threads() -> dict[int, FrameType]:
    """``user_threads``, without housekeeping threads or those that only another can wake."""
    threads = {ident: top for ident, top in user_threads().items() if not _is_housekeeping(top)}
    asleep = _stay_asleep({ident for ident, top in threads.items() if _is_blocked(top)})
    # Look again, since a thread may have started another before it fell asleep.
    return {
        ident: top
        for ident, top in user_threads().items()
        if not (_is_housekeeping(top) or (ident in asleep and _is_blocked(top)))
    }


def user_threads() -> dict[int, FrameType]:
    """The current frame of each thread that could still run the user's code.

    A thread inside rolemaker is shown at the frame by which it entered. Otherwise the dict and a
    frame that stores it would form a cycle, which keeps the user's variables alive.
    """
    tops = {ident: frames.entry_point(top) for ident, top in sys._current_frames().items()}
    for thread in threading.enumerate():
        # A main thread that has ended only waits for the others.
        if thread.name.startswith(frames.OWN_THREAD_PREFIX) or not thread.is_alive():
            tops.pop(thread.ident or 0, None)
    return tops


def _is_housekeeping(top: FrameType) -> bool:
    """Whether this is a library's housekeeping thread, which may wake but runs no user code."""
    for frame in frames.stack(top):
        match _function(frame):
            case "tqdm._monitor", "run":
                return True
            case "torch.utils.data._utils.pin_memory", "_pin_memory_loop":
                return True  # whoever waits for its batches does so with a timeout
            case "multiprocessing.pool", name if name in _POOL_HANDLERS:
                return not frame.f_locals["cache"]  # the cache holds the pending tasks
            case "concurrent.futures.process", "wait_result_broken_or_wakeup":
                return not frame.f_locals["self"].pending_work_items
    return False


def _is_blocked(top: FrameType) -> bool:
    """Whether the thread is in a wait with no timeout that only another thread can end."""
    if frames.is_in_rolemaker(top):  # our own threads release our locks
        return False
    match _function(top):
        case "threading", "join" | "_wait_for_tstate_lock":
            names = top.f_locals
            return names["timeout"] in (None, -1) and names["self"].ident in sys._current_frames()
        case "concurrent.futures.thread", "_worker":
            return bool(top.f_locals["work_queue"].empty())
        case "multiprocessing.pool", "worker":  # of a ThreadPool; a task may be a C function
            tasks = top.f_locals["inqueue"]
            is_in_process = isinstance(tasks, queue.SimpleQueue)
            return is_in_process and tasks.empty() and top.f_locals.get("task") is None
    # Events, conditions, semaphores, futures and queue.Queue all end in a lock's acquire().
    target, method = bytecode.current_call(top)
    if type(target) in _LOCKS:
        return method in ("acquire", "__enter__") and repr(target).startswith("<locked")
    return type(target) is queue.SimpleQueue and method == "get" and target.empty()


def _function(frame: FrameType) -> tuple[object, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name


def _stay_asleep(idents: set[int]) -> set[int]:
    """Those of ``idents`` that sleep and use no CPU time.

    A woken thread looks blocked until it has the GIL, so each is given time to run.
    """
    global _asleep
    first = _cpu_times(idents)
    if not first.items() <= _asleep.items():
        time.sleep(_TIME_TO_RUN)
    _asleep = dict(first.items() & _cpu_times(idents).items())
    return set(_asleep)


def _cpu_times(idents: set[int]) -> dict[int, int]:
    """The nanoseconds that each of these threads has run, for those that are asleep now."""
    times = {}
    for thread in threading.enumerate():
        if thread.ident in idents and thread.native_id:
            with contextlib.suppress(OSError):  # it has ended
                if (
                    b"\nState:\tS"
                    in Path(f"/proc/self/task/{thread.native_id}/status").read_bytes()
                ):
                    # Linux's id for the thread's clock. pthread_getcpuclockid can crash.
                    times[thread.ident] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return times
