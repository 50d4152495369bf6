"""Checks the ending that Parquet and Arrow files share: a footer, its length, and a magic."""

from fetchsafe.formats.problems import Stop, malformed
from fetchsafe.formats.reading import FileBytes


def footer_start(file: FileBytes, magic: bytes, header_length: int) -> int:
    footer_end = file.size - len(magic) - 4
    ending = file.read(footer_end, 4 + len(magic))
    if footer_end < header_length or ending[4:] != magic:
        raise Stop(file.without_ending("the footer"))
    length = int.from_bytes(ending[:4], "little")
    if not 0 < length <= footer_end - header_length:
        raise Stop(malformed(f"a footer of {length:,} bytes, which does not fit the file", footer_end))
    return footer_end - length
