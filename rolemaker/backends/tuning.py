"""Every threshold of the data paths, with its reason."""

# A payload that fits its member's slot rides in the arrival round, which saves all further waits.
# Each member then reads every slot, so their total is capped too. Between hosts all those bytes
# cross the network, and the total is lower. The odd kilobytes leave room for a description.
SLOT_BYTES, SLOTS_TOTAL = 64 << 10, 512 << 10
SLOT_BYTES_ACROSS_HOSTS, SLOTS_TOTAL_ACROSS_HOSTS = 65 << 10, 132 << 10

# On one host, arrays that only move ride along up to this size; past it, the extra copies cost
# more than the wait that they save.
MOVED_IN_RECORD_BYTES = 16 << 10

# Larger payloads pass through two alternating blocks. At 2 MiB both stay in the last-level cache
# (8 MiB was a third slower at 2 ranks), and waits are rare (512 KiB was a fifth slower at 8).
BLOCK_BYTES = 2 << 20

# Where members have a core each, waits are cheap, so a call uses only this much of a block for
# each member. That stays in the cores' own caches (whole blocks were a fifth slower at 2 ranks).
STREAMING_BYTES = 256 << 10

# A broadcast moves in windows of this size where members have a core each.
PIPELINE_BYTES = 512 << 10

# A block is cut into lanes that members add to at the same time. Each lane costs a wait, which
# is repaid by this many bytes of work if it has a core, and by the second figure if it has none.
LANE_BYTES, LANE_BYTES_WITHOUT_CORE = 32 << 10, 256 << 10

# all_reduce_many copies arrays into buckets of this size; a larger array goes alone, uncopied.
BUCKET_BYTES = 1 << 20

# MPI moves this much of each send at a time. Open MPI's Ibcast over TCP ran at half speed on
# 16 MiB at once.
MPI_MOVE_BYTES = 2 << 20

# An all-gather into separate arrays broadcasts each if they average this size. Smaller ones are
# gathered in one buffer and copied, which saves a collective for each member.
OWN_BROADCAST_BYTES = 256 << 10

# A reduce-scatter sends each host only its own totals if they average this size. Otherwise the
# waits for so many windows cost more than sending all totals to all.
OWN_WINDOW_BYTES = 128 << 10

# Before the waiting loop is entered: so many spins (about 20 µs) or, where processes share cores,
# so many seconds of yielding. A count of yields would last far longer beside a rank that computes.
QUICK_SPINS, QUICK_YIELDING = 600, 2e-3


def prepared_ops(members: int) -> int:
    """How many a group keeps, since preparing costs more than a small call. Some take a kilobyte
    for each member."""
    return max(64, min(512, (16 << 10) // members))


def slot_bytes(members: int, is_on_one_host: bool) -> int:
    """A whole number of cache lines."""
    if is_on_one_host:
        size = min(SLOT_BYTES, SLOTS_TOTAL // members)
    else:
        size = min(SLOT_BYTES_ACROSS_HOSTS, SLOTS_TOTAL_ACROSS_HOSTS // members)
    return max(64, size // 64 * 64)


def part_bytes(total_bytes: int, members: int, has_cores_on_one_host: bool) -> int:
    """How much of a reduction or gathering passes through a block at a time."""
    most = members * STREAMING_BYTES if has_cores_on_one_host else BLOCK_BYTES
    return min(total_bytes, most, BLOCK_BYTES)


def mpi_reduction_bytes(members: int) -> int:
    """How much of its share a member combines at a time, so that all parts stay in its cache."""
    return max(32 << 10, min(512 << 10, 2 * BLOCK_BYTES // (members - 1)))


def lanes(block_bytes: int, members: int, cores: int) -> int:
    with_cores = min(cores, block_bytes // LANE_BYTES)
    return max(1, min(members, max(with_cores, block_bytes // LANE_BYTES_WITHOUT_CORE)))
