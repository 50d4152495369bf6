"""Recognises what arrives in place of a file: a git-lfs pointer, a web page, an error message, or nothing."""

import json
import re

from fetchsafe.formats.base import Problem
from fetchsafe.formats.reading import HEAD_SIZE, shown

_MAX_POINTER = 1024
_MAX_BARE_MESSAGE = 1024
_POINTER_VERSIONS = (b"version https://git-lfs.github.com/spec/v1", b"version https://hawser.github.com/spec/v1")
_UTF8_BOM = b"\xef\xbb\xbf"
_ERROR_KEYS = frozenset(
    {"code", "detail", "details", "error", "error_code", "error_description", "errors", "message", "msg", "path"}
    | {"reason", "request_id", "requestid", "status", "statuscode", "success", "timestamp", "type"}
)

# These patterns are left for `re` to compile on first use, since most runs meet no stand-in.
_PROLOGUE = r"(?s)(?:<\?xml.*?\?>|<!--.*?-->)\s*"
_PAGE = r"(?i)<(?:!doctype\s+html|html|head|body|title|meta|script|h1|center)[\s>]"
_BARE_MESSAGE = (
    r"(?i)(?:error:? )?(?:[345]\d\d:? )?(?:"
    r"(?:(?:entry|repository|repo|revision|file|page) )?not found|invalid (?:username or password|credentials)"
    r"|access (?:to \w+ \S+ is restricted|denied)|unauthori[sz]ed|forbidden|bad (?:request|gateway)"
    r"|internal (?:server )?error|service (?:temporarily )?unavailable|gateway time-?out|too many requests"
    r"|rate limit|request has expired|upstream connect error|no healthy upstream|error code: \d+"
    r"|your request to access|please enable access|(?:found|temporary redirect|moved permanently)\. redirecting"
    r")\b"
)


def lfs_pointer(head: bytes) -> tuple[str, int] | None:
    """The SHA-256 and the size of the file that a pointer stands for."""
    if len(head) >= _MAX_POINTER or not head.startswith(_POINTER_VERSIONS):
        return None
    oid = re.search(rb"(?m)^oid sha256:([0-9a-fA-F]{64})\r?$", head)
    size = re.search(rb"(?m)^size ([0-9]{1,19})\r?$", head)
    return (oid[1].decode().lower(), int(size[1])) if oid and size else None


def identify(head: bytes, size: int | None) -> Problem | None:
    """The stand-in that a file's first bytes show, or None. The caller decides whether that is a fault there."""
    if not head:
        return None if size else Problem("empty", "an empty file")
    head = head[:HEAD_SIZE]
    whole = len(head) < HEAD_SIZE if size is None else size <= len(head)
    if whole and (pointer := lfs_pointer(head)):
        return Problem("lfs-pointer", "a git-lfs pointer, not the file", expected_size=pointer[1])
    # A safetensors length can spell `<` or `{`, but its high bytes are zero.
    if 0 in head[:16]:
        return None
    text = head.removeprefix(_UTF8_BOM).decode(errors="replace").strip()
    if text.startswith("<"):
        return _markup(text)
    if not whole:
        return None
    if text.startswith("{"):
        return _json_error(text)
    if len(text) <= _MAX_BARE_MESSAGE and text.count("\n") < 3 and re.match(_BARE_MESSAGE, text):
        return _error_body(text)
    return None


def _markup(text: str) -> Problem | None:
    while prologue := re.match(_PROLOGUE, text):
        text = text[prologue.end() :]
    if re.match(r"<Error[\s>]", text):
        return _error_body(_element(text, "message") or _element(text, "code"))
    if not re.match(_PAGE, text):
        return None
    title = _element(text, "title")
    return Problem("web-page", f'a web page titled "{_repeatable(title)}"' if title else "a web page")


def _element(text: str, tag: str) -> str:
    from html import unescape

    match = re.search(rf"(?i)<{tag}(?:\s[^<>]*)?>([^<]*)", text)
    return unescape(match[1]).strip() if match else ""


def _json_error(text: str) -> Problem | None:
    if '"error' not in text.lower() and '"message"' not in text.lower():
        return None
    try:
        body = {key.lower(): value for key, value in json.loads(text).items()}
    except (ValueError, RecursionError):
        return None
    # A vocabulary or a label map can have "error" among its keys, but has others too, and numbers for values.
    if not body.keys() <= _ERROR_KEYS:
        return None
    error = body.get("error") or body.get("errors") or body.get("message")
    if isinstance(error, list):
        error = error[0]
    if isinstance(error, dict):
        error = str(error.get("message", ""))
    return _error_body(error) if isinstance(error, str) else None


def _error_body(message: str) -> Problem:
    return Problem("error-body", f"an error message: {_repeatable(message)}" if message else "an error message")


def _repeatable(text: str) -> str:
    """A server's text with tokens and signed queries removed, shortened for a message."""
    # Secrets are removed before clipping, since a clipped one would slip past any later redaction.
    return shown(re.sub(r"\bhf_\w{8,}|(?<=Bearer )\S+|(?<=\?)\S+", "...", " ".join(text.split())))
