"""Every threshold of the data paths, with its reason."""

import enum

from rolemaker._util import compiled

# A payload that fits its member's slot travels with the check-in, which saves all further waits.
# The slots' total is capped too, and lower between hosts, where all those bytes cross the network.
# The odd kilobytes leave room for a description.
SLOT_BYTES, SLOTS_TOTAL = 65 << 10, 520 << 10
SLOT_BYTES_ACROSS_HOSTS, SLOTS_TOTAL_ACROSS_HOSTS = 65 << 10, 132 << 10

# Larger payloads pass through two alternating blocks. At 2 MiB both stay in the last-level cache,
# and waits are rare (a reduce in 512 KiB was a quarter slower at 8 ranks on 2 cores).
BLOCK_BYTES = 2 << 20

# Where members have a core each, waits are cheap. So a call uses only this much of a block for each
# member, which stays in the cores' own caches.
WINDOW_BYTES_EACH = 256 << 10

# With a core for each member, a lone sender also cuts its bytes into eight windows of at least this
# size, so that it fills one while the others empty the one before.
PIPELINE_BYTES = 32 << 10

# In a one-shot all-reduce each member reads every input. Past this total a second wait is cheaper.
ONE_SHOT_TOTAL = 32 << 10

# An all-reduce goes round the ring from these sizes: with a core for each member, and without.
# Below them the ring's chain of waits costs more than the two-shot's use of cache.
RING_BYTES, RING_BYTES_WITHOUT_CORE = 64 << 10, 512 << 10

# A two-shot has a cell for each lane and member. More lanes would make the cells too small.
TWO_SHOT_LANES, TWO_SHOT_CELLS = 16, 4096

# A ring's block is cut into lanes that members add to at the same time. Each lane costs a wait, and
# so must hold this many bytes to pay off: with a core for the lane, and without.
LANE_BYTES, LANE_BYTES_WITHOUT_CORE = 32 << 10, 256 << 10

# From this size, a piece that only one member reads is copied by the kernel, once instead of twice.
PULL_BYTES = 64 << 10

# From these sizes an AMD processor claims a step's staged input, and streams a call's ``out``.
# New arrays are not streamed: the system has just zeroed their pages, through the caches.
IS_AMD = bool(compiled.core and compiled.core.IS_AMD)
CLAIMED_BYTES, STREAMED_BYTES = 512, 8 << 20

# A smaller array of Group.empty is copied like any other, since that saves a wait.
SHARED_FROM_BYTES = 16 << 10

# A schedule that reads this much releases the GIL, at a cost of under 1% of its time.
LONG_KERNEL_BYTES = 128 << 10

# Before it enters the waiting loop, a member spins until the first time, in seconds, and yields
# until the second. A count of yields would last far longer beside a rank that computes.
PATIENCE, PATIENCE_WITHOUT_CORE = (30e-6, 300e-6), (0.0, 2e-3)

# An op keeps this many tails. Only members whose shapes keep changing need more than one.
TAILS = 16

# all_reduce_many copies arrays into buckets of this size; a larger array goes alone, uncopied.
BUCKET_BYTES = 1 << 20

# MPI moves this much of each send at a time. Over TCP, Open MPI's Ibcast ran at half speed on
# 16 MiB at once, and MPICH's collectives lost a quarter in pieces of 2 MiB.
MPI_MOVE_BYTES = 8 << 20

# Between hosts a scan works on this much at a time, and needs twice as much memory of its own.
SCAN_WINDOW_BYTES = 2 << 20

# An all-gather into separate arrays broadcasts each if they average this size. Smaller ones are
# gathered in one buffer and copied, which saves a collective for each member.
OWN_BROADCAST_BYTES = 256 << 10

# A reduce-scatter sends each host only its own totals if they average this size. Otherwise the
# waits for so many windows cost more than sending all totals to all.
OWN_WINDOW_BYTES = 128 << 10


class Caching(enum.IntEnum):
    """How a compiled kernel treats the caches for one array. The values never depend on it."""

    PLAIN = 0
    # Prefetching adds a quarter to a Xeon's throughput. On an EPYC it helps only for arrays of
    # Group.empty, and costs a sixth through the blocks.
    PREFETCHED = 1
    # The reader takes the lines out of their writer's cache. Between chiplets, an EPYC overwrites
    # lines at 1.5 GB/s if another core has only read them, and at 14 GB/s if it has taken them.
    CLAIMED = 2
    # Stored past the caches, which saves reading what is about to be overwritten.
    STREAMED = 3


def caching(staged_input: int, out: int, is_shared: bool) -> Caching:
    """Choose the caching for one span. Claiming and streaming were measured on AMD only.

    ``staged_input`` is the span's bytes if it is a step's staged input. ``out`` is the bytes of the
    call's whole ``out`` if the span lies there. Each is otherwise 0. ``is_shared`` says that the
    span is in an array of ``Group.empty``.
    """
    if is_shared or not IS_AMD:
        return Caching.PREFETCHED
    if staged_input >= CLAIMED_BYTES:
        return Caching.CLAIMED
    return Caching.STREAMED if out >= STREAMED_BYTES else Caching.PLAIN


def prepared_ops(members: int) -> int:
    """How many entries a group's cache of prepared ops holds.

    Preparing costs more than a small call. A call makes up to four entries (its op, schedule, plan
    and warm key), and some take a kilobyte for each member.
    """
    return 4 * max(64, min(512, (16 << 10) // members))


def slot_bytes(members: int, is_on_one_host: bool) -> int:
    """The size of each member's slot, in whole cache lines."""
    if is_on_one_host:
        size = min(SLOT_BYTES, SLOTS_TOTAL // members)
    else:
        size = min(SLOT_BYTES_ACROSS_HOSTS, SLOTS_TOTAL_ACROSS_HOSTS // members)
    return max(64, size // 64 * 64)


def is_one_shot(nbytes: int, members: int, is_kept_by_all: bool) -> bool:
    """Whether to reduce in one shot.

    If each part of the result goes to only one member, every byte is read once, so the limit is a
    whole slot.
    """
    if is_kept_by_all:
        return nbytes * members <= ONE_SHOT_TOTAL
    return nbytes <= slot_bytes(members, is_on_one_host=True)


def is_ring(nbytes: int, has_cores: bool) -> bool:
    return nbytes >= (RING_BYTES if has_cores else RING_BYTES_WITHOUT_CORE)


def lanes(nbytes: int, members: int, cores: int) -> int:
    """How many lanes a ring has."""
    nbytes = min(nbytes, BLOCK_BYTES)
    with_cores = min(cores, nbytes // LANE_BYTES)
    return max(1, min(members, max(with_cores, nbytes // LANE_BYTES_WITHOUT_CORE)))


def window_bytes(writers: int, has_cores: bool) -> int:
    """How much of a block is used at a time."""
    return min(BLOCK_BYTES, writers * WINDOW_BYTES_EACH) if has_cores else BLOCK_BYTES


def move_window_bytes(total: int, senders: int, has_cores: bool) -> int:
    most = window_bytes(senders, has_cores)
    return min(most, max(PIPELINE_BYTES, total // 8)) if has_cores and senders == 1 else most


def is_pulled(call: str, longest: int, members: int) -> bool:
    """Whether readers use the kernel's single copy.

    A gather does not, since its root would do all the copying.
    """
    if call == "all_gather":
        return members == 2 and longest >= PULL_BYTES
    return call in ("scatter", "all_to_all") and longest >= PULL_BYTES


def staged_move_bytes(members: int) -> int:
    """How much comes from each member at a time, where MPI may not fill the caller's array.

    Larger windows leave the cache before they are copied out, and smaller ones cost more waits.
    """
    return max(64 << 10, min(BLOCK_BYTES, 4 * BLOCK_BYTES // members))


def mpi_reduction_bytes(members: int) -> int:
    """How much of its share a member combines at a time, so that all parts stay in its cache."""
    return max(32 << 10, min(512 << 10, 2 * BLOCK_BYTES // (members - 1)))
