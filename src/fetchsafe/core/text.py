"""Decodes text that comes from outside, and makes it safe to show in a terminal or a suggested command."""

import json
import re
import sys
import unicodedata

_TERMINAL_CODES = re.compile(rb"\x1b(?:\[[0-9;]{0,32}[A-Za-z])?|\x08")
_NAMED_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
_HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_PLAIN_POSIX_WORD = re.compile(r"[\w@%+:,./-][\w@%+=:,./-]*")
_PLAIN_WINDOWS_WORD = re.compile(r"[\w+:./\\-]+")
_POWERSHELL_QUOTES = '"“”„'


def decode_text(data: bytes) -> str:
    """The text of a file that a program wrote, such as a ref: UTF-8, -16 or -32, told apart as `json.loads` does.

    Line ends become LF, and undecodable bytes U+FFFD.
    """
    return data.decode(json.detect_encoding(data), "replace").replace("\r\n", "\n")


def decode_user_text(data: bytes) -> str:
    """The text of a file that a person saved, such as a log, which may also be in GBK or Windows-1252."""
    from charset_normalizer import from_bytes  # slow to import

    # The candidates must be named. Without them, charset-normalizer misreads many GBK logs, since their text is mostly
    # English, as do chardet, cchardet and chardetng. It also takes a log full of terminal codes for no text at all.
    plain = _TERMINAL_CODES.sub(lambda code: b" " * len(code[0]), data)
    unmarked = ["utf_16_le", "utf_16_be"] if 0 in data else ["gb18030", "cp1252"]
    candidates = ["utf_8", "utf_16", "utf_32", *unmarked]
    match = from_bytes(plain, cp_isolation=candidates, language_threshold=1.0, preemptive_behaviour=False).best()
    return data.decode(match.encoding if match else "utf_8", "replace").removeprefix("\ufeff").replace("\r\n", "\n")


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


def shell_word(text: str, windows: bool = sys.platform == "win32") -> str:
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
