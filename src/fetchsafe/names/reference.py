"""Parses a repo as people type or paste it: an id, an hf:// or modelscope:// URI, a browser URL or a git remote."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_plus

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import HUB_REGISTRY, MODELSCOPE, MODELSCOPE_AI, REPO_TYPES, RepoId
from fetchsafe.core.text import printable, shell_word

_HUB_HOSTS = ("huggingface.co", "hf.co")
_SCOPE_SITES = {"modelscope.cn": MODELSCOPE, "modelscope.ai": MODELSCOPE_AI}
_SCOPE_TYPES = ("model", "dataset")
_SCOPE_TABS = frozenset({"summary", "files", "feedback", "quickstart", "dataPeview"})
_SCOPE_PAGES = frozenset({"studios", "collections", "organization", "profile", "docs", "my", "mcp", "api"})
_SCOPE_VERSION = re.compile(r"[?&](?:version|revision)=([^&#]+)", re.IGNORECASE)
_SHOWN_FILE = re.compile(r"[^#]*[?&]show_file_info=([^&#]+)")
_TYPE_BY_PLURAL = {f"{name}s": name for name in REPO_TYPES}
_FILE_ROUTES = frozenset({"tree", "blob", "resolve", "raw", "blame", "edit"})
_REVISION_ROUTES = _FILE_ROUTES | {"commit", "commits", "revision"}
_ROUTES = _REVISION_ROUTES | {"discussions", "viewer", "settings"}
_SITE_PAGES = frozenset({"blog", "collections", "docs", "learn", "organizations", "papers", "posts", "settings"})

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
# Never an endpoint: that would send the token to whichever site was pasted.
_OTHER_SITE_HINT = "only repos of Hugging Face and ModelScope can be fetched; if it is one, give its id, as org/name"
_SCOPE_HINT = "give modelscope://org/name or modelscope://datasets/org/name, or paste the repo's URL"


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
        default_port = self.port in ("80", "443") or "ssh" in self.scheme
        return self.host.removeprefix("www."), "" if default_port else self.port


def parse_reference(text: str, endpoint: str, repo_type: str | None = None) -> Reference:
    """Raises UsageError for anything that is not a repo on the Hub, on ModelScope or at `endpoint`."""
    asked_type = normal_repo_type(repo_type) if repo_type else None
    text = _tidy(text)
    if not text:
        raise UsageError("no repo was named", _ID_HINT)
    if _LOCAL_PATH.match(text):
        raise UsageError(f"{_shown(text)} is a local path, not a repo id", _ID_HINT)
    home = _split_url(endpoint.strip())
    registry = _scope_site(text) or HUB_REGISTRY
    if text.lower().startswith(("hf://", f"{registry}://")) and not text.lower().startswith(f"{HUB_REGISTRY}://"):
        stated_type, segments = _take_type(_segments(text.partition("://")[2]))
        reference = _from_uri(segments)
    elif registry != HUB_REGISTRY:
        stated_type, reference = _from_scope_page(text)
    elif _is_url(text, home):
        stated_type, segments = _take_type(_below_site(text, home))
        reference = _from_page(segments)
        if shown := _SHOWN_FILE.match(text):  # the Hub's viewer of GGUF and safetensors files
            reference = _build(reference.repo.id, reference.revision, unquote_plus(shown[1]))
    else:
        stated_type, segments = _take_type([part.strip() for part in _segments(text.replace("／", "/"))])
        reference = _from_id(segments)
    if stated_type and asked_type and stated_type != asked_type:
        raise UsageError(
            f"{reference.repo.id} is given as a {stated_type}, but the repo type is set to {asked_type}",
            "leave out the repo type, or correct it",
        )
    repo = RepoId(reference.repo.id, stated_type or asked_type or "model", registry)
    if not repo.is_on_hub and not ("/" in repo.id and repo.type in _SCOPE_TYPES):
        raise UsageError(f"{repo} is not a model or a dataset of ModelScope's", _SCOPE_HINT)
    return replace(reference, repo=repo)


def scope_mirror(text: str) -> str | None:
    """`modelscope://` for the namesake of each repo, or `modelscope://org/name`. None for another kind of mirror."""
    text = _tidy(text)
    if (word := text.lower().removesuffix("://")) in _SCOPE_SITES.values():
        return f"{word}://"
    if not (registry := _scope_site(text)):
        return None
    if (url := _split_url(text)) and url.site[0] in _SCOPE_SITES and not url.segments:
        return f"{registry}://"
    reference = parse_reference(text, "")
    if reference.path or reference.quant:
        raise UsageError("a mirror is a whole repo", _SCOPE_HINT)
    return f"{reference.repo}@{quote(reference.revision, safe='')}" if reference.revision else str(reference.repo)


def normal_repo_type(text: str) -> str:
    name = _tidy(text).lower().removesuffix("s")
    if name not in REPO_TYPES:
        raise UsageError(f"{_shown(text)} is not a repo type", f"use one of {', '.join(REPO_TYPES)}")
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
        raise UsageError(f"{_shown(text)} is not a revision", "give a branch, a tag, a commit or refs/pr/N")
    return revision


def is_repo_id(text: str) -> bool:
    """The Hub's own rule, which also makes an id safe as the name of a cache folder."""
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
    if not segments or "buckets" in segments[-3:-1] or segments[0] in _SITE_PAGES:
        return None
    typed = [length for length in (3, 2) if len(segments) >= length and segments[-length] in _TYPE_BY_PLURAL]
    repo_type = _TYPE_BY_PLURAL[segments[-typed[0]]] if typed else "model"
    name = "/".join(segments[1 - typed[0] :] if typed else segments[-2:]).removesuffix(".git")
    return RepoId(name, repo_type) if is_repo_id(name) and name not in _TYPE_BY_PLURAL else None


def _tidy(text: str) -> str:
    return _INVISIBLE.sub("", text).strip().strip(_WRAPPING)


def _shown(text: str) -> str:
    """Quoted for a message, without whatever could be a credential."""
    text = _TOKEN.sub("hf_…", text)
    if "@" in text:
        text = "…@" + text.rpartition("@")[2]
    text = text.partition("?")[0]
    return f"'{printable(text[:120])}{'…' if len(text) > 120 else ''}'"


def _segments(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _is_url(text: str, home: _Url | None) -> bool:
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
    if host in _HUB_HOSTS or (rest and match[2]):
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
    elif url.site[0] in _HUB_HOSTS:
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
    if not segments or segments[0] in _SITE_PAGES or (len(segments) == 1 and segments[0] in _TYPE_BY_PLURAL):
        raise UsageError("the URL is not the page of a repo", _ID_HINT)
    return segments if segments[0] in (*_TYPE_BY_PLURAL, "buckets") else ["models", *segments]


def _scope_site(text: str) -> str | None:
    """Which of ModelScope's sites a URI or a URL is of."""
    if not (url := _split_url(text) if _is_url(text, None) else None):
        scheme = text.partition("://")[0].lower() if "://" in text else None
        return scheme if scheme in _SCOPE_SITES.values() else None
    return url.scheme if url.scheme in _SCOPE_SITES.values() else _SCOPE_SITES.get(url.site[0])


def _from_scope_page(text: str) -> tuple[str, Reference]:
    """Its pages are the Hub's but for the tabs, and `file/view` in place of `blob`."""
    url = _split_url(text)
    stated_type, segments = _take_type(url.segments if url else [])
    if len(segments) < 2 or (not stated_type and segments[0] in _SCOPE_PAGES):
        raise UsageError("the URL is not the page of a model or a dataset", _SCOPE_HINT)
    name, rest = segments[:2], segments[2:]
    if rest[:2] == ["file", "view"]:
        rest = ["blob", *rest[2:]]
    elif _SCOPE_TABS.intersection(rest[:1]):
        rest = []
    if not rest and (version := _SCOPE_VERSION.search(text)):
        rest = ["tree", version[1]]
    return stated_type or "model", _from_page([*name, *rest])


def _take_type(segments: list[str]) -> tuple[str | None, list[str]]:
    if len(segments) < 2:
        return None, segments
    if segments[0] == "buckets":
        raise UsageError("a bucket is not a repo: it has no commits to verify against", "use `hf buckets` for it")
    if segments[0] in _TYPE_BY_PLURAL:
        return _TYPE_BY_PLURAL[segments[0]], segments[1:]
    return None, segments


def _from_id(segments: list[str]) -> Reference:
    """`org/name[@revision][:quant]`, or the path of a page without its host."""
    if "@" in "".join(segments[:2]):
        name, _, revision = "/".join(segments).partition("@")
        revision, colon, quant = revision.partition(":")
        return _build(name + colon + quant, unquote(revision))
    if len(segments) > 2 and not _ROUTES.intersection(segments[1:3]):
        name = "/".join(segments[:2])
        words = f"{name} {shell_word('/'.join(segments[2:]))}"
        raise UsageError(
            f"{_shown('/'.join(segments))} is not a repo id: it has more than one slash",
            f"give a file or a folder as an argument of its own: {words}" if is_repo_id(name) else _ID_HINT,
        )
    return _from_page(segments)


def _from_uri(segments: list[str]) -> Reference:
    """`org/name[@revision][/path]`"""
    if "@" not in "".join(segments[:2]):
        return _build("/".join(segments[:2]), None, "/".join(segments[2:]))
    name, _, rest = "/".join(segments).partition("@")
    return _build(name, *_take_revision(rest))


def _from_page(segments: list[str]) -> Reference:
    """`org/name[/route/revision[/path]]`, where a legacy name has no `org/`."""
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
        raise UsageError(f"{_shown('/'.join(segments))} is not the page of a repo, a folder or a file", _ID_HINT)
    if route not in _REVISION_ROUTES or not rest:
        return _build(name)
    revision, path = _take_revision("/".join(rest))
    return _build(name, revision, unquote(path) if route in _FILE_ROUTES else "")


def _take_revision(text: str) -> tuple[str, str]:
    nested = _NESTED_REF.match(text)
    revision = nested[0] if nested else text.partition("/")[0]
    return unquote(revision), text[len(revision) + 1 :]


def _build(name: str, revision: str | None = None, path: str = "") -> Reference:
    name, colon, quant = (part.strip() for part in name.replace("：", ":").partition(":"))
    if not is_repo_id(name):
        raise UsageError(
            f"{_shown(name)} is not a repo id",
            "an id is owner/name, in ASCII letters, digits, '-', '_' and '.', without '--' or '..'",
        )
    if colon and not _QUANT.fullmatch(quant):
        raise UsageError(f"what follows '{name}:' is not the name of a quant", f"write it as {name}:Q4_K_M")
    if path and (path.startswith("/") or ".." in re.split(r"[/\\]", path)):
        raise UsageError(f"{_shown(path)} is not a path inside a repo", "give it from the repo's root, without '..'")
    return Reference(RepoId(name), None if revision is None else check_revision(revision), path or None, quant or None)
