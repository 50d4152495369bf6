"""`clean` removes what was abandoned, and nothing that is in use."""

import os

import pytest
from filelock import FileLock

import fetchsafe
from fetchsafe import clean
from fetchsafe.stores.state.claims import Claims
from tests.support.folders import assert_holds, repo_folder, write_files
from tests.support.origins import link, refuse, run, state_of

FILES = {"config.json": b"{}", "weights.bin": b"w" * 100}
OURS = f".fetchsafe/partial/{'a' * 64}.0a0b0c0d.idle.part"
ASIDE = ".fetchsafe/aside/20250101-000000-0a0b/config.json"
BY_HF = f"blobs/{'b' * 64}.0a1b2c3d.incomplete"


def abandon(root, sizes):
    write_files(root, {name: b"x" * size for name, size in sizes.items()})
    for name in sizes:
        os.utime(root / name, (0, 0))
    return root


@pytest.fixture
def root(hub, cache):
    repo = hub.add_repo("org/model", FILES)
    fetchsafe.get("org/model")
    return abandon(repo_folder(cache, repo), {OURS: 1000, BY_HF: 2000, ASIDE: 500})


def left(root):
    return {name for name in (OURS, BY_HF, ASIDE) if (root / name).exists()}


def test_without_an_answer_it_only_lists(root, cache, capsys):
    before = state_of(cache)
    result = run(capsys, "clean")
    assert result.code == 0 and state_of(cache) == before
    assert result.stdout.splitlines() == [
        f"resumable    2.0 kB  org/model: {BY_HF}",
        f"resumable    1.0 kB  org/model: {OURS}",
        f"set aside     500 B  org/model: {ASIDE}",
        "3 files, 3.5 kB; nothing was removed.",
        "hint: to remove them: fetchsafe clean --yes",
    ]


def test_set_aside_files_go_only_when_asked_for(root, capsys):
    assert run(capsys, "clean", "--yes", "--json").json["bytes_freed"] == 3000
    assert left(root) == {ASIDE}
    assert run(capsys, "clean", root, "--yes", "--set-aside").code == 0
    assert left(root) == set()
    assert fetchsafe.audit(offline=True).findings == []
    assert run(capsys, "clean").stdout == "Nothing to clean.\n"


def test_it_finds_the_caches_and_folders_below_the_one_named(root, cache, tmp_path, capsys):
    assert run(capsys, "clean", cache.parent, "--yes").code == 0
    assert left(root) == {ASIDE}
    nested, outside = (abandon(tmp_path / name, {OURS: 1000}) for name in ("models/org/a", "outside"))
    link(tmp_path / "models/linked", outside)
    assert f"{nested}: {OURS}" in run(capsys, "clean", tmp_path / "models", "--yes").stdout
    assert (left(nested), left(outside)) == (set(), {OURS})


def test_live_downloads_are_spared(root, cache, capsys):
    Claims(str(root / ".fetchsafe/partial")).take("a" * 64)
    with FileLock(cache / ".locks" / root.name / f"{'b' * 64}.lock"):
        assert run(capsys, "clean", "--yes").code == 0
    assert left(root) == {OURS, BY_HF, ASIDE}


def test_a_partial_that_is_written_to_meanwhile_is_spared_whatever_the_locks_say(root, cache):
    def go_ahead(*_):
        (root / BY_HF).write_bytes(b"y" * 2000)
        return True

    assert clean(str(cache), set_aside=False, confirm=go_ahead).bytes_freed == 1000
    assert left(root) == {BY_HF, ASIDE}


def test_what_a_snapshot_uses_is_spared(root, capsys):
    (snapshot,) = (root / "snapshots").iterdir()
    link(snapshot / "config.json", root / ASIDE)
    link(snapshot / "weights.bin", root / BY_HF)
    run(capsys, "clean", "--yes", "--set-aside")
    assert left(root) == {BY_HF, ASIDE}


def test_clean_removes_only_downloaders_partials_from_a_plain_folder(tmp_path, capsys):
    mine = FILES | {"mine.incomplete": b"x"}
    folder = write_files(tmp_path / "model", mine)
    abandon(folder, {OURS: 10, f".cache/huggingface/download/x.{'b' * 64}.incomplete": 20})
    assert [f.size for f in fetchsafe.verify(folder, quick=True).findings if f.kind == "abandoned-partial"] == [20, 10]
    assert "Removed 2 files, 30 B." in run(capsys, "clean", folder, "--yes").stdout
    assert_holds(folder, mine, ignore=())


def test_links_out_of_the_folder_are_not_followed(tmp_path, capsys):
    outside = write_files(tmp_path / "outside", {"thesis.txt": b"years"})
    (tmp_path / "model/.fetchsafe").mkdir(parents=True)
    link(tmp_path / "model/.fetchsafe/aside", outside)
    run(capsys, "clean", tmp_path / "model", "--yes", "--set-aside")
    assert_holds(outside, {"thesis.txt": b"years"})


def test_one_unreadable_repo_does_not_stop_the_rest(root, cache, capsys, monkeypatch):
    refuse(monkeypatch, write_files(cache / "models--a--theirs", {"blobs/x": b""}))
    result = run(capsys, "clean", "--yes")
    assert result.code == 3 and "a/theirs" in result.stdout
    assert left(root) == {ASIDE}


def test_a_folder_that_is_not_there(tmp_path, capsys):
    assert run(capsys, "clean", tmp_path / "absent").code == 3
