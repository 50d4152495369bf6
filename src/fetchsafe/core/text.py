"""Text that comes from outside: reading it whatever its encoding, and showing it without obeying it."""

import codecs
import re
import unicodedata

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SAMPLE_BYTES = 64 * 1024
_HIGH_BYTE = re.compile(rb"[\x80-\xff]")
# GBK's punctuation, block elements and everyday characters. Accented Latin letters seldom pair up this way.
_EVERYDAY_GBK = re.compile(rb"([\xa1-\xa3\xa9\xb0-\xd7][\xa1-\xfe]|\xa8[\x78-\x87])|[\x81-\xfe][\x40-\xfe]|[\x80-\xff]")

_NAMED_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
_HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_PLAIN_POSIX_WORD = re.compile(r"[\w@%+:,./-][\w@%+=:,./-]*")
_PLAIN_WINDOWS_WORD = re.compile(r"[\w+:./\\-]+")
_POWERSHELL_QUOTES = '"“”„'


def decode_text(data: bytes) -> str:
    """The text of a file as editors and shells save it, with LF line ends. Undecodable bytes become U+FFFD."""
    return _decode(data).removeprefix("\ufeff").replace("\r\n", "\n")


def _decode(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    if wide := _wide_encoding(data[:_SAMPLE_BYTES]):
        return data.decode(wide, "replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode(_narrow_encoding(data), "replace")


def _wide_encoding(sample: bytes) -> str | None:
    """UTF-16 and UTF-32 give themselves away by where their zero bytes fall."""
    zeros = [sample[offset::4].count(0) for offset in range(4)]
    units = len(sample) // 4
    if units and min(zeros[2:]) >= 0.9 * units > 2 * zeros[0]:
        return "utf-32-le"
    if units and min(zeros[:2]) >= 0.9 * units > 2 * zeros[3]:
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if max(even, odd) > max(3 * min(even, odd), len(sample) / 25, 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _narrow_encoding(data: bytes) -> str:
    first = _HIGH_BYTE.search(data)
    start = first.start() if first else 0
    sample = data[start : start + 16 * _SAMPLE_BYTES]
    as_utf8 = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    broken = as_utf8.count("\ufffd")
    sound = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - broken
    if sound > broken or (len(sample) > 1 and not broken):  # UTF-8 that was cut or has a stray byte
        return "utf-8"
    characters = _EVERYDAY_GBK.findall(sample)
    return "gb18030" if 2 * sum(map(bool, characters)) > len(characters) else "cp1252"


def _is_hidden(character: str) -> bool:
    return unicodedata.category(character) in _HIDDEN_CATEGORIES


def _escape(character: str) -> str:
    code = ord(character)
    numeric = f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
    return _NAMED_ESCAPES.get(character, numeric)


def printable(text: str) -> str:
    """One line that a terminal shows as it is: whatever would move, colour, hide or reorder text is spelt out."""
    if text.isprintable():
        return text
    return "".join(_escape(character) if _is_hidden(character) else character for character in text)


def shell_word(text: str, windows: bool = False) -> str:
    """One argument of a suggested command, quoted only if it has to be."""
    return _windows_word(text) if windows else _posix_word(text)


def _posix_word(text: str) -> str:
    if _PLAIN_POSIX_WORD.fullmatch(text):
        return text
    if not any(map(_is_hidden, text)):
        return "'" + text.replace("'", "'\\''") + "'"
    return "$'" + "".join(map(_dollar_quoted, text)) + "'"


def _dollar_quoted(character: str) -> str:
    # A quote goes in octal too: in a shell without $'…', \' would end the quoting.
    if not _is_hidden(character) and character not in "'\\":
        return character
    stands_for_a_byte = "\udc80" <= character <= "\udcff"
    encoded = character.encode("utf-8", "surrogateescape" if stands_for_a_byte else "surrogatepass")
    return "".join(f"\\{byte:03o}" for byte in encoded)


def _windows_word(text: str) -> str:
    """Double quotes suit both cmd and PowerShell. What they cannot hold is written for PowerShell, inert in cmd."""
    if _PLAIN_WINDOWS_WORD.fullmatch(text):
        return text
    unsafe = _POWERSHELL_QUOTES + ("%" if text.count("%") > 1 else "")
    pieces = []
    for character in text:
        if character in unsafe or _is_hidden(character):
            code = ord(character)
            pieces.append(f"$([char]{code})" if code < 0x10000 else f"$([char]::ConvertFromUtf32({code}))")
        else:
            pieces.append("`" + character if character in "$`" else character)
    # Backslashes before the closing quote would escape it.
    trailing = len(text) - len(text.rstrip("\\"))
    return '"' + "".join(pieces) + "\\" * trailing + '"'
