"""Makes the bcryptprimitives.dll that Wine 8 lacks, and that every extension written in Rust imports.

It has no code: its one export, ProcessPrng, forwards to RtlGenRandom, which takes the same arguments.
"""

import struct

NAME = "bcryptprimitives.dll"
_SECTION_ADDRESS, _FILE_ALIGNMENT = 0x1000, 0x200


def contents() -> bytes:
    exports = _export_table()
    dos = b"MZ".ljust(0x3C, b"\0") + struct.pack("<I", 0x40)
    # x86-64, one section, a DLL.
    coff = b"PE\0\0" + struct.pack("<HH12xHH", 0x8664, 1, 240, 0x2022)
    layout = struct.pack("<H22xQII", 0x20B, 0x1_8000_0000, _SECTION_ADDRESS, _FILE_ALIGNMENT)
    # For the console of Windows 6, at any address.
    system = struct.pack("<H6xH6xII4xHH36xI", 6, 6, 2 * _SECTION_ADDRESS, _FILE_ALIGNMENT, 3, 0x160, 16)
    directories = struct.pack("<II120x", _SECTION_ADDRESS, len(exports))
    place = (len(exports), _SECTION_ADDRESS, _FILE_ALIGNMENT, _FILE_ALIGNMENT)
    section = struct.pack("<8sIIII12xI", b".edata", *place, 0x4000_0040)
    headers = dos + coff + layout + system + directories + section
    return headers.ljust(_FILE_ALIGNMENT, b"\0") + exports.ljust(_FILE_ALIGNMENT, b"\0")


def _export_table() -> bytes:
    functions, names, ordinals, dll, export, forward = (_SECTION_ADDRESS + at for at in (40, 44, 48, 50, 82, 114))
    directory = struct.pack("<12x7I", dll, 1, 1, 1, functions, names, ordinals)
    strings = struct.pack("32s32s32s", NAME.encode(), b"ProcessPrng", b"advapi32.SystemFunction036")
    return directory + struct.pack("<IIH", forward, export, 0) + strings
