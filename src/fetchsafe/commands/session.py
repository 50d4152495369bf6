"""What one call of the API works with."""

import contextlib
from collections.abc import Iterator

from fetchsafe.catalog import Catalog
from fetchsafe.check.hashes import Hashes
from fetchsafe.core.events import OnEvent
from fetchsafe.core.faults import Fault
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk


class Session:
    """The settings, the progress channel, the catalog and the digests found so far."""

    def __init__(self, settings: Settings, monitor: Monitor) -> None:
        self.settings = settings
        self.monitor = monitor
        self.hashes = Hashes(monitor)
        self.catalog = Catalog(settings, monitor)
        self.set_aside: list[tuple[str, str]] = []
        """Names of files, and where they were moved to."""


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
        session.catalog.close()
        for name, moved_to in [] if session.monitor.callback_failed else session.set_aside:
            session.monitor.say("warning", f"{name} was set aside, as {moved_to}")
