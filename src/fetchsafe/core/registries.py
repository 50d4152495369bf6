"""The registries that repos can be on: their names, their hosts and the shape of their web pages' URLs."""

from typing import NamedTuple

HUB_REGISTRY = "hub"


class RegistryInfo(NamedTuple):
    """What is known of one site of a registry without asking it."""

    name: str
    """For messages. The sites of one registry have different repos, and share a name, a client and a cache."""
    hosts: tuple[str, ...]
    repo_types: tuple[str, ...]
    default_branch: str
    lists_history: bool
    """Whether its API lists a repo's earlier commits."""
    other_pages: frozenset[str]
    """The first parts of URL paths that are not repos."""
    tabs: frozenset[str] = frozenset()
    """What may follow a repo's name in the URL of its page, besides the Hub's routes."""
    file_route: tuple[str, ...] = ("blob",)
    """What stands between a repo's name and the revision in the URL of a file's page."""


_MODELSCOPE = RegistryInfo(
    "ModelScope",
    hosts=("modelscope.cn",),
    repo_types=("model", "dataset"),
    default_branch="master",
    lists_history=False,
    other_pages=frozenset({"studios", "collections", "organization", "profile", "docs", "my", "mcp", "api"}),
    tabs=frozenset({"summary", "files", "feedback", "quickstart", "dataPeview"}),
    file_route=("file", "view"),
)

REGISTRIES = {
    HUB_REGISTRY: RegistryInfo(
        "Hugging Face",
        hosts=("huggingface.co", "hf.co"),
        repo_types=("model", "dataset", "space", "kernel"),
        default_branch="main",
        lists_history=True,
        other_pages=frozenset({"blog", "collections", "docs", "learn", "organizations", "papers", "posts", "settings"}),
    ),
    "modelscope": _MODELSCOPE,
    "modelscope-ai": _MODELSCOPE._replace(hosts=("modelscope.ai",)),
}
"""By the key that `RepoId.registry` and stored files hold. Except for the Hub, it is the scheme of a repo's name."""
