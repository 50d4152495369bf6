"""A real exFAT, which folds case, has no links, and refuses some names."""

import os
import shutil
import subprocess
import sys

import pytest

import fetchsafe
from tests.support.folders import assert_holds
from tests.support.hints import words_of

_PROGRAMS = ("mkfs.exfat", "losetup", "mount.exfat-fuse")


@pytest.fixture
def exfat(tmp_path):
    """The empty top folder of the disk."""
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, _PROGRAMS)):
        pytest.skip(f"needs root on Linux, and {', '.join(_PROGRAMS)}")
    image, top = tmp_path / "image", tmp_path / "exfat"
    image.write_bytes(bytes(2**23))
    top.mkdir()
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    if not (device := subprocess.run(["losetup", "-f", "--show", image], capture_output=True).stdout.strip()):
        pytest.skip("there is no loop device here")
    try:
        if subprocess.run(["mount.exfat-fuse", device, top], capture_output=True).returncode:
            pytest.skip("cannot mount through FUSE here")
        yield top
        subprocess.run(["umount", "--lazy", top], check=True)
    finally:
        subprocess.run(["losetup", "-d", device], check=True)


@pytest.mark.parametrize("new_bytes", [b"first", b"second"])
@pytest.mark.parametrize(("old", "new"), [("Model-Q4.dat", "model-q4.dat"), ("Sub/Model.dat", "sub/model.dat")])
def test_a_rename_of_case_alone_leaves_the_file_under_its_new_name(hub, exfat, old, new, new_bytes):
    repo = hub.add_repo("org/model", {old: b"first"})
    fetchsafe.get("org/model", local_dir=exfat)
    repo.commit({old: None, new: new_bytes})
    fetchsafe.get("org/model", local_dir=exfat)
    assert_holds(exfat, {new: new_bytes})
    assert fetchsafe.verify(exfat).ok


def test_a_renamed_file_that_is_not_selected_stays(hub, exfat):
    repo = hub.add_repo("org/model", {"Model.bin": b"weights", "README.md": b"text"})
    fetchsafe.get("org/model", local_dir=exfat)
    repo.commit({"Model.bin": None, "model.bin": b"weights"})
    fetchsafe.get("org/model", "README.md", local_dir=exfat)
    assert (exfat / "model.bin").read_bytes() == b"weights"


@pytest.mark.parametrize("place", ["local_dir", "cache_dir"])
def test_names_that_differ_in_case_never_displace_each_other(hub, exfat, place):
    hub.add_repo("org/model", {"A.txt": b"upper", "a.txt": b"lower"})
    with pytest.raises(fetchsafe.ListingError, match="collide"):
        fetchsafe.get("org/model", **{place: exfat})
    path = fetchsafe.get("org/model", "A.txt", **{place: exfat}).path
    with pytest.raises(fetchsafe.ListingError, match="collide"):
        fetchsafe.get("org/model", "a.txt", **{place: exfat})
    assert_holds(path.parent, {"A.txt": b"upper"})


def test_a_file_that_is_in_the_way_by_case_is_named_as_the_one_to_move(hub, exfat, tmp_path):
    hub.add_repo("org/model", {"A.txt": b"upper", "a.txt": b"lower"})
    fetchsafe.get("org/model", "A.txt", local_dir=exfat)
    fetchsafe.lock("org/model", include="a.txt", lock=tmp_path / "lock")
    for choice in ({"exclude": "A.txt"}, {"lock": tmp_path / "lock"}):
        with pytest.raises(fetchsafe.ListingError, match=r"'A\.txt', which is in .* already") as refusal:
            fetchsafe.get("org/model", local_dir=exfat, **choice)
        assert refusal.value.hint.startswith("move 'A.txt' away")
    assert_holds(exfat, {"A.txt": b"upper"})


def test_a_file_of_another_spelling_is_set_aside_where_a_lock_cannot_show_a_rename(hub, exfat, tmp_path):
    repo = hub.add_repo("org/model", {"A.txt": b"upper", "a.txt": b"lower"})
    fetchsafe.get("org/model", "A.txt", local_dir=exfat)
    repo.commit({"README.md": b"new"})
    fetchsafe.lock("org/model", include="a.txt", lock=tmp_path / "lock")
    (note,) = fetchsafe.get("org/model", local_dir=exfat, lock=tmp_path / "lock").findings
    assert (exfat / note.moved_to).read_bytes() == b"upper"


@pytest.mark.parametrize("name", ["a_<old>.dat", "why?[1]/a.dat", "x" * 256])
def test_a_refused_name_stops_that_file_alone_and_the_hint_works(hub, cli, exfat, name):
    hub.add_repo("org/model", {name: b"refused", "é" * 200: b"fine"})
    result = cli("get", "org/model", "--local-dir", exfat)
    assert (result.code, f"could not fetch {name}: its name" in result.stderr) == (3, True), result
    assert_holds(exfat, {"é" * 200: b"fine"})
    advice = words_of(result.stderr[result.stderr.index("--exclude") :])
    assert cli("get", "org/model", "--local-dir", exfat, *advice).code == 0
    assert_holds(exfat, {"é" * 200: b"fine"})


def test_one_exclude_covers_every_refused_name(hub, cli, exfat):
    refused = [f"{number}_<old>.dat" for number in range(20)] + ["why?/a.dat", "x" * 256, "y" * 257]
    hub.add_repo("org/model", dict.fromkeys(refused, b"refused") | {"ok.dat": b"fine"})
    result = cli("get", "org/model", "--local-dir", exfat)
    advice = words_of(result.stderr[result.stderr.index("--exclude") :])
    assert ("22 more files" in result.stderr, len(advice)) == (True, 5), result
    assert cli("get", "org/model", "--local-dir", exfat, *advice).code == 0
    assert_holds(exfat, {"ok.dat": b"fine"})


def test_a_refused_name_under_output_gets_the_hint_to_choose_another(hub, exfat):
    hub.add_repo("org/model", {"a_<old>.dat": b"data"})
    with pytest.raises(fetchsafe.DiskError) as refusal:
        fetchsafe.get("org/model", "a_<old>.dat", output=exfat)
    assert refusal.value.hint.startswith("give --output a file name")
    assert fetchsafe.get("org/model", "a_<old>.dat", output=exfat / "a.dat").path.read_bytes() == b"data"
