"""Parses a repo as people type or paste it: an id, a URI such as hf://org/name, a browser URL or a git remote."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_plus

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import REPO_TYPES, RepoId
from fetchsafe.core.registries import HUB_REGISTRY, REGISTRIES, RegistryInfo
from fetchsafe.core.text import printable, shell_word

_HUB = REGISTRIES[HUB_REGISTRY]
_OTHER_SCHEMES = [scheme for scheme in REGISTRIES if scheme != HUB_REGISTRY]
_SCHEME_BY_HOST = {host: scheme for scheme in _OTHER_SCHEMES for host in REGISTRIES[scheme].hosts}
_REVISION_IN_QUERY = re.compile(r"[?&](?:version|revision)=([^&#]+)", re.IGNORECASE)
_SHOWN_FILE = re.compile(r"[^#]*[?&]show_file_info=([^&#]+)")
_TYPE_BY_PLURAL = {f"{name}s": name for name in REPO_TYPES}
_FILE_ROUTES = frozenset({"tree", "blob", "resolve", "raw", "blame", "edit"})
_REVISION_ROUTES = _FILE_ROUTES | {"commit", "commits", "revision"}
_ROUTES = _REVISION_ROUTES | {"discussions", "viewer", "settings"}

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_WRAPPING = " \t\r\n\u00a0\u2007\u2009\u202f\u3000'\"`‘’“”«»「」<>"
_ID_PART = re.compile(r"\w(?:[\w.-]{0,94}\w)?", re.ASCII)
_QUANT = re.compile(r"\w[\w.+-]*", re.ASCII)
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{0,15})://", re.IGNORECASE)
_AUTHORITY = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?", re.IGNORECASE)
_DOMAIN = re.compile(r"[\w.-]+\.[a-z]{2,}|localhost|[0-9]+(?:\.[0-9]+){3}", re.IGNORECASE)
_SCP_REMOTE = re.compile(r"[\w.-]+@([\w.-]+):(?![0-9]+/[^/]+/)(.*)")
_NESTED_REF = re.compile(r"refs/(?:pr/[0-9]+|(?:convert|heads|tags)/[^/]+)(?=/|$)")
_LOCAL_PATH = re.compile(r"[/\\~]|\.\.?(?:[/\\]|$)|[A-Za-z]:[/\\]")
_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")

_ID_HINT = "give an id such as openai-community/gpt2, or paste the repo's URL"
# The hint never suggests --endpoint, which would send the token to whichever site was pasted.
_OTHER_SITE_HINT = (
    f"only repos of {' and '.join(dict.fromkeys(info.name for info in REGISTRIES.values()))} can be fetched; "
    "if it is one, give its id, as org/name"
)


@dataclass(frozen=True)
class Reference:
    """A repo, and the revision, path or quant that was named with it."""

    repo: RepoId
    revision: str | None = None
    path: str | None = None
    """A file or a folder inside the repo."""
    quant: str | None = None


class _Url(NamedTuple):
    """A URL without its credentials, query and fragment, so that nothing secret can reach a message."""

    scheme: str
    host: str
    port: str
    segments: list[str]

    @property
    def site(self) -> tuple[str, str]:
        """The host and any unusual port, for comparing two URLs."""
        default_port = self.port in ("80", "443") or "ssh" in self.scheme
        return self.host.removeprefix("www."), "" if default_port else self.port


def parse_reference(text: str, endpoint: str, repo_type: str | None = None) -> Reference:
    """Read what the user gave as a repo. Raises UsageError unless it is one of a known registry or of `endpoint`."""
    asked_type = normal_repo_type(repo_type) if repo_type else None
    text = _tidy(text)
    if not text:
        raise UsageError("no repo was named", _ID_HINT)
    if _LOCAL_PATH.match(text):
        raise UsageError(f"{quoted_safely(text)} is a local path, not a repo id", _ID_HINT)
    registry = other_registry(text) or HUB_REGISTRY
    stated_type, reference = _from_any_form(text, registry, _split_url(endpoint.strip()))
    if stated_type and asked_type and stated_type != asked_type:
        raise UsageError(
            f"{reference.repo.id} is given as a {stated_type}, but the repo type is set to {asked_type}",
            "leave out the repo type, or correct it",
        )
    repo = RepoId(reference.repo.id, stated_type or asked_type or "model", registry)
    info = repo.registry_info
    if not repo.is_on_hub and not ("/" in repo.id and repo.type in info.repo_types):
        raise UsageError(f"{repo} is not {_any_repo_type(info)} of {info.name}'s", _uri_hint(registry))
    return replace(reference, repo=repo)


def registry_mirror(text: str) -> str | None:
    """The address of a mirror that is another registry, or None for any other mirror.

    `scheme://` stands for the repo of the same name there, and `scheme://org/name[@revision]` for one repo.
    """
    text = _tidy(text)
    if (word := text.lower().removesuffix("://")) in _OTHER_SCHEMES:
        return f"{word}://"
    if not (registry := other_registry(text)):
        return None
    if (url := _split_url(text)) and url.site[0] in _SCHEME_BY_HOST and not url.segments:
        return f"{registry}://"
    reference = parse_reference(text, "")
    if reference.path or reference.quant:
        raise UsageError("a mirror is a whole repo", _uri_hint(registry))
    return f"{reference.repo}@{quote(reference.revision, safe='')}" if reference.revision else str(reference.repo)


scope_mirror = registry_mirror


def normal_repo_type(text: str) -> str:
    """The repo type in the singular and in lower case. Raises UsageError if it is none."""
    name = _tidy(text).lower().removesuffix("s")
    if name not in REPO_TYPES:
        raise UsageError(f"{quoted_safely(text)} is not a repo type", f"use one of {', '.join(REPO_TYPES)}")
    return name


def check_revision(text: str) -> str:
    """The revision without stray spaces, if it is safe as a path under refs/ and as part of a URL."""
    revision = _INVISIBLE.sub("", text).strip()
    parts = revision.split("/")
    if (
        not revision.isprintable()
        or ".." in revision
        or any(character in revision for character in "\\:?*")  # git forbids them, and so does Windows
        or any(part in ("", ".") or len(part.encode()) > 255 for part in parts)
    ):
        raise UsageError(f"{quoted_safely(text)} is not a revision", "give a branch, a tag, a commit or refs/pr/N")
    return revision


def is_repo_id(text: str) -> bool:
    """Whether the Hub allows this id. Its rule also makes an id safe as the name of a cache folder."""
    parts = text.split("/")
    return (
        len(parts) <= 2
        and all(_ID_PART.fullmatch(part) for part in parts)
        and not ("--" in text or ".." in text or text.endswith(".git"))
    )


def repo_in_url(url: str) -> RepoId | None:
    """The repo of a git remote or a recorded URL. The host may be any mirror, with any path prefix."""
    text = _tidy(url)
    if text[:5].lower() == "hf://":
        try:
            return parse_reference(text, "").repo
        except UsageError:
            return None
    parsed = _split_url(text) if _is_url(text, None) and not _LOCAL_PATH.match(text) else None
    if parsed is None:
        return None
    segments = parsed.segments
    for index in range(1, len(segments) - 1):
        if segments[index] in _ROUTES and (index > 1 or segments[2] not in _ROUTES):
            segments = segments[:index]
            break
    if not segments or "buckets" in segments[-3:-1] or segments[0] in _HUB.other_pages:
        return None
    typed = [length for length in (3, 2) if len(segments) >= length and segments[-length] in _TYPE_BY_PLURAL]
    repo_type = _TYPE_BY_PLURAL[segments[-typed[0]]] if typed else "model"
    name = "/".join(segments[1 - typed[0] :] if typed else segments[-2:]).removesuffix(".git")
    return RepoId(name, repo_type) if is_repo_id(name) and name not in _TYPE_BY_PLURAL else None


def _tidy(text: str) -> str:
    """The text without the spaces, quotes and invisible characters that pasting adds."""
    return _INVISIBLE.sub("", text).strip().strip(_WRAPPING)


def quoted_safely(text: str) -> str:
    """The text quoted for a message, without whatever could be a credential."""
    text = _TOKEN.sub("hf_…", text)
    if "@" in text:
        text = "…@" + text.rpartition("@")[2]
    text = text.partition("?")[0]
    return f"'{printable(text[:120])}{'…' if len(text) > 120 else ''}'"


def _segments(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _is_url(text: str, home: _Url | None) -> bool:
    """Whether the text is a URL, with or without its scheme, rather than an id. `home` is the endpoint."""
    if "://" in text or _SCP_REMOTE.fullmatch(text):
        return True
    first, *rest = _segments(text) or [""]
    credentials, _, authority = first.rpartition("@")
    match = _AUTHORITY.fullmatch(authority)
    if ":" in credentials or first.lower() in ("http:", "https:"):
        return True
    if not match:
        return False
    host = match[1].lower().removeprefix("www.")
    if host in _HUB.hosts or (rest and match[2]):
        return True
    if rest and home and "." in host and host == home.site[0]:
        return True
    # An owner may have a dot in its name, so one slash after a dotted word is still an id.
    return _DOMAIN.fullmatch(host) is not None and len(rest) > (0 if credentials else 1)


def _split_url(text: str) -> _Url | None:
    if remote := _SCP_REMOTE.fullmatch(text):
        return _Url("ssh", remote[1].lower(), "", _segments(remote[2]))
    scheme = _SCHEME.match(text)
    authority, _, path = re.split(r"[?#]", text[scheme.end() if scheme else 0 :], maxsplit=1)[0].partition("/")
    match = _AUTHORITY.fullmatch(authority.rpartition("@")[2])
    if not match:
        return None
    return _Url(scheme[1].lower() if scheme else "https", match[1].lower().rstrip("."), match[2] or "", _segments(path))


def _below_site(text: str, home: _Url | None) -> list[str]:
    """The URL's path below the endpoint or the Hub, always beginning with a repo type."""
    url = _split_url(text)
    if url is None:
        raise UsageError("the repo's URL is malformed", _ID_HINT)
    if home and url.site == home.site and url.segments[: len(home.segments)] == home.segments:
        segments = url.segments[len(home.segments) :]
    elif url.site[0] in _HUB.hosts:
        segments = url.segments
    elif "@" in text.partition("://")[2].partition("/")[2]:  # a slash in a password makes part of it look like a host
        raise UsageError("the URL is of neither the Hub nor the endpoint", _OTHER_SITE_HINT)
    else:
        site = url.host + (f":{url.port}" if url.site[1] else "")
        raise UsageError(
            f"the URL is of {site}, not of the Hub or below the configured endpoint",
            _OTHER_SITE_HINT,
        )
    if segments[:1] == ["api"] and segments[1:2] and segments[1] in _TYPE_BY_PLURAL:
        segments = segments[1:]
    if not segments or segments[0] in _HUB.other_pages or (len(segments) == 1 and segments[0] in _TYPE_BY_PLURAL):
        raise UsageError("the URL is not the page of a repo", _ID_HINT)
    return segments if segments[0] in (*_TYPE_BY_PLURAL, "buckets") else ["models", *segments]


def other_registry(text: str) -> str | None:
    """The registry other than the Hub that a URI's scheme or a URL's host names."""
    if not (url := _split_url(text) if _is_url(text, None) else None):
        scheme = text.partition("://")[0].lower() if "://" in text else None
        return scheme if scheme in _OTHER_SCHEMES else None
    return url.scheme if url.scheme in _OTHER_SCHEMES else _SCHEME_BY_HOST.get(url.site[0])


def _any_repo_type(info: RegistryInfo) -> str:
    return " or ".join(f"a {name}" for name in info.repo_types)


def _uri_hint(registry: str) -> str:
    return f"give {registry}://org/name or {registry}://datasets/org/name, or paste the repo's URL"


def _from_any_form(text: str, registry: str, home: _Url | None) -> tuple[str | None, Reference]:
    """The repo type that the text states, if any, and the rest of what it names. `home` is the endpoint."""
    if text.lower().startswith("hf://" if registry == HUB_REGISTRY else ("hf://", f"{registry}://")):
        stated_type, segments = _take_type(_segments(text.partition("://")[2]))
        return stated_type, _from_uri(segments)
    if registry != HUB_REGISTRY:
        return _from_other_registrys_page(text, registry)
    if not _is_url(text, home):
        stated_type, segments = _take_type([part.strip() for part in _segments(text.replace("／", "/"))])
        return stated_type, _from_id(segments)
    stated_type, segments = _take_type(_below_site(text, home))
    reference = _from_page(segments)
    if shown := _SHOWN_FILE.match(text):  # the Hub's viewer of GGUF and safetensors files
        reference = _build(reference.repo.id, reference.revision, unquote_plus(shown[1]))
    return stated_type, reference


def _from_other_registrys_page(text: str, registry: str) -> tuple[str, Reference]:
    """Read the URL of a page on another registry, by rewriting its path as the Hub would spell it."""
    url, info = _split_url(text), REGISTRIES[registry]
    stated_type, segments = _take_type(url.segments if url else [])
    if len(segments) < 2 or (not stated_type and segments[0] in info.other_pages):
        raise UsageError(f"the URL is not the page of {_any_repo_type(info)}", _uri_hint(registry))
    name, rest = segments[:2], segments[2:]
    if tuple(rest[: len(info.file_route)]) == info.file_route:
        rest = ["blob", *rest[len(info.file_route) :]]
    elif info.tabs.intersection(rest[:1]):
        rest = []
    if not rest and (revision := _REVISION_IN_QUERY.search(text)):
        rest = ["tree", revision[1]]
    return stated_type or "model", _from_page([*name, *rest])


def _take_type(segments: list[str]) -> tuple[str | None, list[str]]:
    """Split a leading `datasets` or the like off a path."""
    if len(segments) < 2:
        return None, segments
    if segments[0] == "buckets":
        raise UsageError("a bucket is not a repo: it has no commits to verify against", "use `hf buckets` for it")
    if segments[0] in _TYPE_BY_PLURAL:
        return _TYPE_BY_PLURAL[segments[0]], segments[1:]
    return None, segments


def _from_id(segments: list[str]) -> Reference:
    """Read `org/name[@revision][:quant]`, or the path of a page without its host."""
    if "@" in "".join(segments[:2]):
        name, _, revision = "/".join(segments).partition("@")
        revision, colon, quant = revision.partition(":")
        return _build(name + colon + quant, unquote(revision))
    if len(segments) > 2 and not _ROUTES.intersection(segments[1:3]):
        name = "/".join(segments[:2])
        words = f"{name} {shell_word('/'.join(segments[2:]))}"
        raise UsageError(
            f"{quoted_safely('/'.join(segments))} is not a repo id: it has more than one slash",
            f"give a file or a folder as an argument of its own: {words}" if is_repo_id(name) else _ID_HINT,
        )
    return _from_page(segments)


def _from_uri(segments: list[str]) -> Reference:
    """Read `org/name[@revision][/path]`."""
    if "@" not in "".join(segments[:2]):
        return _build("/".join(segments[:2]), None, "/".join(segments[2:]))
    name, _, rest = "/".join(segments).partition("@")
    return _build(name, *_take_revision(rest))


def _from_page(segments: list[str]) -> Reference:
    """Read `org/name[/route/revision[/path]]`, where a legacy name has no `org/`."""
    is_legacy = len(segments) > 2 and segments[1] in _ROUTES and segments[2] not in _ROUTES
    length = 1 if is_legacy else 2
    name = unquote("/".join(segments[:length])).removesuffix(".git")
    route, *rest = segments[length:] or [""]
    if route == "discussions" and rest and rest[0].isdecimal():
        raise UsageError(
            "the URL is of a discussion, not of files",
            f"for a pull request, give {_build(name).repo.id} and --revision refs/pr/{rest[0]}",
        )
    if route and route not in _ROUTES:
        raise UsageError(f"{quoted_safely('/'.join(segments))} is not the page of a repo, a folder or a file", _ID_HINT)
    if route not in _REVISION_ROUTES or not rest:
        return _build(name)
    revision, path = _take_revision("/".join(rest))
    return _build(name, revision, unquote(path) if route in _FILE_ROUTES else "")


def _take_revision(text: str) -> tuple[str, str]:
    """Split `revision/path`. Only a revision such as `refs/pr/1` may hold a slash that is not escaped."""
    nested = _NESTED_REF.match(text)
    revision = nested[0] if nested else text.partition("/")[0]
    return unquote(revision), text[len(revision) + 1 :]


def _build(name: str, revision: str | None = None, path: str = "") -> Reference:
    """Check the parts of a reference and put them together. `name` may end in `:quant`."""
    name, colon, quant = (part.strip() for part in name.replace("：", ":").partition(":"))
    if not is_repo_id(name):
        raise UsageError(
            f"{quoted_safely(name)} is not a repo id",
            "an id is owner/name, in ASCII letters, digits, '-', '_' and '.', without '--' or '..'",
        )
    if colon and not _QUANT.fullmatch(quant):
        raise UsageError(f"what follows '{name}:' is not the name of a quant", f"write it as {name}:Q4_K_M")
    if path and (path.startswith("/") or ".." in re.split(r"[/\\]", path)):
        raise UsageError(
            f"{quoted_safely(path)} is not a path inside a repo", "give it from the repo's root, without '..'"
        )
    return Reference(RepoId(name), None if revision is None else check_revision(revision), path or None, quant or None)
