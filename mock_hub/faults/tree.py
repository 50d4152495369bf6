"""Listings that mislead."""

import re
from collections.abc import Callable
from urllib.parse import urlencode

from mock_hub.blob import Blob
from mock_hub.content import Source, as_content
from mock_hub.listing import Entry, masked
from mock_hub.log import file_matches
from mock_hub.messages import Request, Response
from mock_hub.rules import Fault, Stage


def _on_pages(name: str, strike: Callable[[Request, Response], None], *, linked: bool = False) -> Fault:
    def applies(request: Request, response: Response) -> bool:
        return isinstance(response.document, list) and (not linked or "Link" in response.headers)

    return Fault(name, Stage.RESHAPE, strike, ("tree",), applies)


def edit_entries(edit: Callable[[Entry], Entry | None], path: str = "*") -> Fault:
    """List what `edit` returns for each matching file, or nothing for None. It must not change its argument."""

    def strike(request: Request, response: Response) -> None:
        entries = (
            edit(entry) if entry.get("type") == "file" and file_matches(entry.get("path"), path) else entry
            for entry in response.document
        )
        response.set_json([entry for entry in entries if entry is not None])

    return _on_pages("edit_entries", strike)


def mask_digests(path: str = "*") -> Fault:
    """List LFS digests as asterisks, as a gated repo does."""
    return edit_entries(masked, path)


def lie_about_size(path: str, size: int) -> Fault:
    def edit(entry: Entry) -> Entry:
        lfs = {"lfs": {**entry["lfs"], "size": size}} if "lfs" in entry else {}
        return {**entry, "size": size, **lfs}

    return edit_entries(edit, path)


def extra_entry(path: str, source: Source = b"uninvited") -> Fault:
    """List one more file on the last page, under any name at all, even one that is taken. It cannot be fetched."""
    entry = Blob(as_content(source), lfs=False).tree_entry(path)

    def strike(request: Request, response: Response) -> None:
        if "Link" not in response.headers:
            response.set_json([*response.document, entry])

    return _on_pages("extra_entry", strike)


def next_page_on(endpoint: str) -> Fault:
    """Link to the next page on another endpoint, as a mirror does that passes on the origin's headers."""

    def strike(request: Request, response: Response) -> None:
        path = request.hub_target.partition("?")[0]
        response.headers["Link"] = f"<{endpoint}{path}?{response.headers['Link'].partition('?')[2]}"

    return _on_pages("next_page_on", strike, linked=True)


def repeat_page() -> Fault:
    """Link to the page itself as the next one."""

    def strike(request: Request, response: Response) -> None:
        query = urlencode({"cursor": "0", **request.query})
        response.headers["Link"] = re.sub(r"\?[^>]*", f"?{query}", response.headers["Link"], count=1)

    return _on_pages("repeat_page", strike, linked=True)


def ignore_cursor() -> Fault:
    """Answer every later page with the first one, link included, as the olah mirror does."""
    first_pages: dict[str, tuple[list[Entry], str]] = {}

    def strike(request: Request, response: Response) -> None:
        if "cursor" not in request.query and "Link" in response.headers:
            first_pages[request.path] = (response.document, response.headers["Link"])
        elif request.path in first_pages:
            entries, response.headers["Link"] = first_pages[request.path]
            response.set_json(entries)

    return _on_pages("ignore_cursor", strike)
