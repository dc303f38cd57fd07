"""Reads the table of contents of nvcc's container."""

import struct

MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
MACHINE_CODE = 2


def architectures_in(data):
    """The compute capabilities that the one fatbin within `data` has machine code for."""
    at = data.index(MAGIC) + 16
    end, found = at + struct.unpack_from("<Q", data, at - 8)[0], []
    while at < end:
        kind, header_bytes, body_bytes, architecture = struct.unpack_from("<H2xIQ12xI", data, at)
        if kind == MACHINE_CODE:
            found.append(architecture)
        at += header_bytes + body_bytes
    return sorted(found)
