"""How many requests the Hub allows, and how long that alone will make a download take."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fetchsafe.core.units import human_duration

_STATE = re.compile(r'"([^"]*)"\s*;\s*r=(\d{1,12})\s*;\s*t=(\d{1,12})')
_POLICY = re.compile(r"\bq=([1-9]\d{0,11})\s*;\s*w=(\d{1,12})")
# The Hub's published quotas for anonymous users, each with that of a free account.
_QUOTA_WITH_TOKEN = {500: 1000, 3000: 5000}


class Allowance(NamedTuple):
    """`quota` requests in each fixed `window` of seconds, of which `left` remain until the `reset`."""

    name: str
    left: int
    reset: int
    quota: int
    window: int

    @classmethod
    def read(cls, headers: Mapping[str, str]) -> "Allowance | None":
        state, policy = _STATE.search(headers.get("ratelimit", "")), _POLICY.search(headers.get("ratelimit-policy", ""))
        return cls(state[1], *map(int, (state[2], state[3], *policy.groups()))) if state and policy else None

    def seconds_for(self, requests: int) -> int:
        """Until the last of so many requests may be made."""
        windows = math.ceil((requests - self.left) / self.quota)
        return self.reset + (windows - 1) * self.window if windows > 0 else 0


def wait_notice(name: str, demands: list[tuple[Allowance | None, int]], *, has_token: bool) -> str | None:
    """The line for a download that will have to wait for an allowance. `demands` has the requests that each gets."""
    allowances = {allowance.name: allowance for allowance, _ in demands if allowance}
    requests: Counter[str] = Counter()
    for allowance, count in demands:
        if allowance:
            requests[allowance.name] += count
    bound = max(allowances.values(), key=lambda each: each.seconds_for(requests[each.name]), default=None)
    if bound is None or not (seconds := bound.seconds_for(needed := requests[bound.name])):
        return None
    limit = f"{name} allows {bound.quota:,} requests in {human_duration(bound.window)} and has {bound.left:,} left"
    advice = "a paid plan has a higher limit" if has_token else _what_a_token_changes(bound, needed)
    return f"{limit}; these files need {needed:,}, so expect at least {human_duration(seconds)} from there; {advice}"


def _what_a_token_changes(anonymous: Allowance, requests: int) -> str:
    if not (quota := _QUOTA_WITH_TOKEN.get(anonymous.quota)):
        return "a token may raise the limit: hf auth login"
    seconds = anonymous._replace(left=quota, quota=quota).seconds_for(requests)
    effect = f"make that {human_duration(seconds)}" if seconds else "spare the wait"
    return f"a free account's token would {effect}: hf auth login"
