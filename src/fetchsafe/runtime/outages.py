"""What the user is told when an outage is waited out."""

import math
import time

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import human_duration


def waiting_notice(name: str, fault: Fault, lasted: float, limit: float) -> str:
    since = time.strftime("%H:%M:%S", time.localtime(time.time() - lasted))
    how_long = "until it is back" if limit == math.inf else f"for up to {human_duration(limit)}; see --retry-for"
    return f"{name} has been failing since {since} ({fault.detail}); waiting {how_long}"
