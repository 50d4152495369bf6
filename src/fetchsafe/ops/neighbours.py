"""Files that `hf download` has put into a folder from another repo than the folder's main one."""

from collections import defaultdict
from collections.abc import Iterator

from fetchsafe.check.subject import Subject
from fetchsafe.core.names import series_of
from fetchsafe.ops.candidates import Candidates
from fetchsafe.stores import hf_files
from fetchsafe.stores.folder import HF_HOME
from fetchsafe.stores.origins import Origin

_MODEL_CONFIGS = ("config.json", "model_index.json")


def neighbours_by_hf(candidates: Candidates, main: Subject, recorded: set[str]) -> Iterator[Origin]:
    """Each origin's `commits` names the files that are its own. `recorded` are the commits of our own records."""
    by_hf = candidates.by_hf
    if not (by_hf and main.repo and main.manifest):
        return
    is_in_main_model = _MainModel(main, by_hf).includes
    names_at = defaultdict(set)
    for name, commit in by_hf.commits.items():
        if commit != main.commit and commit not in recorded and name in main.files and not is_in_main_model(name):
            names_at[commit].add(name)
    free = set().union(*names_at.values())
    for commit in sorted(names_at, key=lambda commit: (-len(names_at[commit]), commit)):
        if (names := names_at[commit] & free) and candidates.is_of_another_repo(commit, main.repo):
            # A shard set is judged as one, at whatever commits its parts were fetched.
            series = set(map(series_of, names)) - {None}
            names |= {name for name in free if series_of(name) in series}
            free -= names
            repo, branch = candidates.traced(commit) or (None, None)
            origin = Origin("hf", repo, commit, branch, entries=hf_files.usable_tree(main.path(HF_HOME), commit))
            origin.commits = {name: by_hf.commits[name] for name in names}
            origin.digests = {name: digest for name, digest in by_hf.digests.items() if name in names}
            yield origin


class _MainModel:
    """Files that load together with the main repo's are a mixture if they are not its own, and never a neighbour."""

    def __init__(self, main: Subject, by_hf: Origin) -> None:
        own = [name for name in main.files if main.entry(name) and by_hf.commits.get(name, main.commit) == main.commit]
        self._selected = main.selected or set()
        self._series = set(map(series_of, own)) - {None}
        parts = (name.rpartition("/") for name in own)
        self._folders = tuple(folder + slash for folder, slash, base in parts if base in _MODEL_CONFIGS)

    def includes(self, name: str) -> bool:
        return name in self._selected or name.startswith(self._folders) or series_of(name) in self._series
