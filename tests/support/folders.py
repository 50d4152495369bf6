"""Writes, reads and compares folders as {path: bytes}."""

from pathlib import Path

_BOOKKEEPING = (".fetchsafe/", ".cache/huggingface/")


def write_files(folder, files):
    for name, data in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_as_bytes(data))
    return Path(folder)


def read_files(folder, ignore=_BOOKKEEPING):
    """Follows links; a dangling one reads as None. `ignore` holds path prefixes."""
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if not path.is_dir()}
    return {
        name: path.read_bytes() if path.exists() else None
        for name, path in paths.items()
        if not name.startswith(tuple(ignore))
    }


def assert_holds(folder, files, ignore=_BOOKKEEPING):
    """The folder or snapshot holds these files and no others, bookkeeping aside."""
    __tracebackhide__ = True
    found = read_files(folder, ignore)
    problems = [f"{name}: missing" for name in files if name not in found]
    problems += [f"{name}: not expected" for name in found if name not in files]
    for name in files.keys() & found.keys():
        if found[name] != (expected := _as_bytes(files[name])):
            problems.append(f"{name}: {_difference(found[name], expected)}")
    if problems:
        raise AssertionError("\n  ".join([f"in {folder}:", *sorted(problems)]))


def repo_folder(cache, repo):
    """Where the cache keeps a mock_hub repo."""
    return Path(cache, "--".join([f"{repo.type}s", *repo.id.split("/")]))


def snapshot_folder(cache, repo, revision="main"):
    return repo_folder(cache, repo) / "snapshots" / repo[revision].sha


def _as_bytes(data):
    return data.encode("utf-8") if isinstance(data, str) else data


def _difference(found, expected):
    if found is None:
        return "a dangling link"
    if len(found) != len(expected):
        return f"{len(found)} bytes instead of {len(expected)}"
    return f"differs at byte {next(at for at in range(len(found)) if found[at] != expected[at])}"
