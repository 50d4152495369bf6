"""The outcome for a file that the repo does not have. It matters only if a loader would take it for the model."""

import posixpath
from functools import cached_property

from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.mismatches import MIXED
from fetchsafe.check.outcomes import Outcome
from fetchsafe.check.structure import Inspections, first_damage
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import is_needed_to_load, role_of, suffix_of
from fetchsafe.names.shadowing import SHADOWING, SHADOWING_DETAIL, hidden_by
from fetchsafe.stores.remedies import SetAside


class Strays:
    """Judges the extra files of one identity, which has a listing."""

    def __init__(self, identity: Identity, context: Context, inspections: Inspections) -> None:
        self._identity, self._scan, self._context, self._inspections = identity, identity.scan, context, inspections

    def outcome(self, name: str) -> Outcome:
        if not is_needed_to_load(name):
            return Outcome(name, "noted")
        hidden = list(filter(self._identity.entry, hidden_by(name, self._scan.files.__contains__)))
        if left_over := self._left_from_another_commit(name, hidden):
            return left_over
        flaw = first_damage(self._inspections.of(name))
        state = f"; {flaw.kind}: {flaw.detail}" if flaw else ""
        # A sound conversion to another format is left in peace: some servers write one into every snapshot.
        if hidden and (flaw or f"{name}.index.json" in hidden):
            is_mere_note = self._context.quick and not flaw
            return Outcome(name, "noted" if is_mere_note else "unproven", Problem(SHADOWING, SHADOWING_DETAIL + state))
        return Outcome(name, "noted", Problem("extra", f"not among the repo's files, so not verified{state}"))

    def _left_from_another_commit(self, name: str, hidden: list[str]) -> Outcome | None:
        identity, listing = self._identity, self._identity.listing
        assert listing
        if role_of(name) != "weights" or self._context.quick:
            return None
        if not (commit := self._context.commit_of(self._scan, name, identity.other_commits)):
            return None
        since, now = f"left from commit {commit[:8]}", listing.commit[:8]
        if _place_and_format(name) in self._unsupplied:
            detail = f"{since}, and the weights of {now} are not here; fetchsafe get with --local-dir fetches them"
            return Outcome(name, "unproven", Problem(MIXED, detail))
        # Only a whole listing can show that the repo does not have two formats.
        if f"{name}.index.json" in listing.entries or (listing.whole and hidden):
            remedy = SetAside(self._scan.path(name), name, self._scan.files[name], listing.repo, listing.commit)
            problem = Problem(MIXED, f"{since}; loaders take it in place of the weights of {now}")
            return Outcome(name, "damaged", problem, remedy)
        return None

    @cached_property
    def _unsupplied(self) -> set[tuple[str, str]]:
        """By format, since a GGUF from one repo often lies beside the tokenizer of another."""
        assert self._identity.listing
        weights = [name for name in self._identity.listing.entries if role_of(name) == "weights"]
        supplied = {posixpath.dirname(name) for name in weights if name in self._scan.files}
        return {_place_and_format(name) for name in weights if posixpath.dirname(name) not in supplied}


def _place_and_format(name: str) -> tuple[str, str]:
    """The same loader takes either of PyTorch's formats."""
    suffix = suffix_of(name)
    return posixpath.dirname(name), "safetensors" if suffix == "bin" else suffix
