"""Every threshold of the data paths, with its reason."""

# Payloads up to this size ride in the arrival round. Every member then reads every payload,
# so the total is capped too.
INLINE_BYTES = 4096
INLINE_TOTAL = 256 << 10
RECORD_OVERHEAD = 64  # the signature, and flags

# Larger payloads pass through two alternating blocks of this size.
BLOCK_BYTES = 2 << 20

# A block is cut into lanes that members add to at the same time. Each lane costs a wait, which
# is only repaid by this many bytes of work and by a core to do it on.
LANE_BYTES = 64 << 10

# all_reduce_many copies arrays into buckets of this size; a larger array goes alone, uncopied.
BUCKET_BYTES = 1 << 20

# A message up to this size travels inside its letter, and its sender does not wait for a receive.
LETTER_BYTES = 64 << 10


def inline_bytes(members: int) -> int:
    return min(INLINE_BYTES, INLINE_TOTAL // members)
