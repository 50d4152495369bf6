"""What one call of the API works with. The network stack is imported only when it is needed."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from fetchsafe.check.hashes import Hashes
from fetchsafe.core.errors import ListingError
from fetchsafe.core.events import OnEvent
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Manifest, RepoId
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk

if TYPE_CHECKING:
    from fetchsafe.sources.hub import Hub
    from fetchsafe.sources.site import Client

# For a look at the Hub that the command can do without.
BRIEF_PATIENCE = 6.0
_OUT_OF_REACH = ("connection", "stalled", "certificate", "proxy")


class Session:
    def __init__(self, settings: Settings, monitor: Monitor) -> None:
        self.settings = settings
        self.monitor = monitor
        self.hashes = Hashes(monitor)
        self._manifests: dict[tuple[RepoId, str], Manifest] = {}
        self.set_aside: list[tuple[str, str]] = []
        """Names of files, and where they were moved to."""
        self.unavailable: Fault | None = None
        """Why the endpoint is not to be asked again in this call."""
        if settings.offline:
            hint = "run again without --offline, and with HF_HUB_OFFLINE unset"
            self.unavailable = Fault("offline", "working offline", hint=hint, final=True)

    @cached_property
    def client(self) -> "Client":
        from fetchsafe.sources.site import Client

        return Client()

    @cached_property
    def hub(self) -> "Hub":
        from fetchsafe.sources.hub import Hub
        from fetchsafe.sources.site import Site

        site = Site(self.client, self.settings.endpoint, self.settings.token)
        return Hub(site, self.monitor, self.settings.api_timeout)

    def manifest_from_hub(self, repo: RepoId, revision: str, patience: float) -> Manifest:
        """For the checking commands, which ask about many repos and must not wait out a dead network for each."""
        if known := self._manifests.get((repo, revision)):
            return known
        if self.unavailable:
            raise self.unavailable
        try:
            listing = self.hub.listing(repo, self.hub.pin(repo, revision, patience), patience=patience)
            if listing.masked:
                raise self.hub.gated(repo)
        except Fault as fault:
            if fault.kind in _OUT_OF_REACH:
                self.unavailable = fault
            raise
        except ListingError as error:
            raise Fault(error.kind, error.message, hint=error.hint, final=True, error=ListingError) from None
        self._manifests[repo, revision] = listing.manifest
        return listing.manifest


@contextlib.contextmanager
def open_session(settings: Settings, progress: OnEvent | None) -> Iterator[Session]:
    """Foreign exceptions end here: callers see only our own."""
    session = Session(settings, Monitor(progress))
    try:
        yield session
        session.set_aside.clear()  # the report tells of them
    except Fault as fault:
        raise fault.as_error() from None
    except OSError as error:
        if session.monitor.callback_failed:
            raise
        raise disk.disk_error(error, "the destination") from error
    finally:
        if "client" in vars(session):
            session.client.close()
        for name, moved_to in [] if session.monitor.callback_failed else session.set_aside:
            session.monitor.say("warning", f"{name} was set aside, as {moved_to}")
