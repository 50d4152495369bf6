"""What commands can share, and keep between calls: connections, the TLS context, tokens and listings."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable

import anyio

from fetchsafe.http.client import Client
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.protocols import Listing
from fetchsafe.sources.site import ReadToken, Site

_MOST_ENTRIES_KEPT = 200_000


class Network:
    """Serves any number of commands at once, on the one event loop that made it."""

    def __init__(self) -> None:
        self._client = Client()
        self._sites: dict[Hashable, Site] = {}
        self._listings: OrderedDict[Hashable, Listing] = OrderedDict()
        self.listing_locks: defaultdict[Hashable, anyio.Lock] = defaultdict(anyio.Lock)
        """So that commands which want one listing at the same time ask for it once."""

    def site(self, address: str, token_from: Settings | None = None) -> Site:
        key = address, token_from.given_token if token_from else False
        if key not in self._sites:
            self._sites[key] = Site(self._client, address, token_from.read_token if token_from else None)
        return self._sites[key]

    def site_with(self, address: str, read_token: ReadToken | None, cookie: str) -> Site:
        """For a registry with a token of its own. It is apart from the Hub's, even at the same address."""
        if (key := (address, read_token, cookie)) not in self._sites:
            self._sites[key] = Site(self._client, address, read_token, cookie)
        return self._sites[key]

    def kept_listing(self, key: Hashable) -> Listing | None:
        if key in self._listings:
            self._listings.move_to_end(key)
        return self._listings.get(key)

    def keep_listing(self, key: Hashable, listing: Listing) -> None:
        """The least recently used make room. The newest stays, whatever its size."""
        self._listings[key] = listing
        total = sum(len(kept.manifest.entries) for kept in self._listings.values())
        while total > _MOST_ENTRIES_KEPT and len(self._listings) > 1:
            total -= len(self._listings.popitem(last=False)[1].manifest.entries)

    def close(self) -> None:
        self._client.close()
