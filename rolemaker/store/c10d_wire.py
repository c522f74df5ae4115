"""The wire format of torch's TCPStore: a query byte, then each argument after its length."""

import struct

VALIDATE, SET, COMPARE_SET, GET, ADD, CHECK, WAIT = (bytes([code]) for code in range(7))
NUM_KEYS, DELETE_KEY, APPEND, MULTI_GET, MULTI_SET = (bytes([code]) for code in range(7, 12))
CANCEL_WAIT, PING, LIST_KEYS = (bytes([code]) for code in (12, 13, 17))

MAGIC = struct.pack("<I", 0x3C85F7CE)
READY = STOP_WAITING = b"\0"
NOT_READY = WAIT_CANCELED = b"\1"

LENGTH = struct.Struct("<Q")
NUMBER = struct.Struct("<q")
MOST_KEY_BYTES = 4096
MOST_VALUE_BYTES = 8 << 20  # torch's own limit


def frame(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data
