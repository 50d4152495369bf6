"""`clean --duplicates` has verified identical files take the space of one, and changes what no file reads."""

import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import scan_cache_dir

import fetchsafe
from fetchsafe.stores import disk
from fetchsafe.stores.state.claims import running
from tests.support import ollama
from tests.support.builders import MIB
from tests.support.folders import read_files, repo_folder, write_files
from tests.support.origins import flip, link, state_of
from tests.support.systems import needs_symlinks

WEIGHTS = ollama.gguf(MIB + 100)
FILES = {"README.md": b"# A model\n", "sub/other.txt": b"# B model\n", "model.gguf": WEIGHTS}


class Apps:
    """One GGUF in the cache, in Ollama's store, and under another name and with no origin in LM Studio's."""

    def __init__(self, hub, top, monkeypatch, weights=WEIGHTS):
        self.repo = hub.add_repo("org/model", FILES | {"model.gguf": weights})
        monkeypatch.setenv("HF_HUB_CACHE", str(top / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(top / "hub"))
        monkeypatch.setenv("OLLAMA_MODELS", str(top / "ollama"))
        self.cached = (fetchsafe.get("org/model").path / "model.gguf").resolve()
        ollama.install(top / "ollama", "registry.ollama.ai/library/a/latest", ollama.layers_of(weights))
        self.oldest = ollama.blob_path(top / "ollama", weights)
        write_files(os.path.expanduser("~"), {".lmstudio-home-pointer": str(top / "studio")})
        self.renamed = write_files(top / "studio/models", {"mine.gguf": weights}) / "mine.gguf"
        self.top, self.copies = top, [self.cached, self.oldest, self.renamed]

    def inodes(self):
        return len({path.stat().st_ino for path in self.copies})


@pytest.fixture
def apps(hub, tmp_path, monkeypatch):
    """On a disk without reflinks."""
    found = Apps(hub, tmp_path, monkeypatch)
    with disk.File(str(found.cached)) as file:
        if file.may_share_blocks():
            pytest.skip("the disk for temporary files may have reflinks")
    return found


def share(folder=None, **options):
    return fetchsafe.clean(folder, duplicates=True, **{"confirm": True} | options)


def test_without_reflinks_it_says_so_and_links_only_on_request(apps, cli):
    before = state_of(apps.top)
    *lines, _, hint = cli("clean", "--duplicates", "--yes").stdout.splitlines()
    assert len(lines) == 2 and all(f"the same as {apps.oldest}; this disk cannot share blocks" in x for x in lines)
    assert "a write through one name then changes all" in hint
    assert "nothing was removed" in cli(*hint.split(": fetchsafe ")[1].split()).stdout
    assert cli("clean", "--hard-links", "--yes").code == 2
    assert state_of(apps.top) == before
    done = cli("clean", "--duplicates", "--hard-links", "--yes")
    assert done.stdout.endswith("Freed 2.1 MB: shared the space of 2 duplicates.\n")
    assert (apps.inodes(), apps.renamed.read_bytes()) == (1, WEIGHTS)
    assert cli("clean", "--duplicates").stdout == "Nothing to clean.\n"
    assert fetchsafe.verify([apps.top / "hub", apps.top / "ollama"]).ok


def test_only_the_files_in_a_named_folder_change(apps, folder):
    copy = write_files(folder, {"a.gguf": WEIGHTS}) / "a.gguf"
    os.utime(copy, (0, 0))
    assert [each.path for each in share(folder, hard_links=True).shared] == ["a.gguf"]
    assert (apps.inodes(), copy.stat().st_nlink) == (3, 2)


def test_identical_files_that_match_no_digest_are_left(apps):
    """The change lies between the samples."""
    for path in apps.copies:
        flip(path, 9000)
    assert share(hard_links=True).findings == []
    assert apps.inodes() == 3


@pytest.mark.parametrize("which", ["renamed", "oldest"])
def test_a_file_that_changes_after_the_question_is_left(apps, which):
    def edit(*_):
        flip(getattr(apps, which))
        return True

    report = share(hard_links=True, confirm=edit)
    assert {each.kind for each in report.findings} == {"kept-copy"}
    assert [path for path in apps.copies if path.read_bytes() != WEIGHTS] == [getattr(apps, which)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs permissions, and to tell writers from readers")
def test_a_private_file_an_open_one_and_a_running_download_are_left(apps):
    apps.renamed.chmod(0o600)
    with open(apps.cached, "r+b"):
        assert [each.kind for each in share(hard_links=True).findings] == ["kept-copy"] * 2
    with running(str(apps.cached.parent.parent / ".fetchsafe/partial")):
        assert share(hard_links=True).shared == []
    assert apps.inodes() == 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs permissions")
@pytest.mark.parametrize(("mode", "is_named", "names"), [(0o755, False, 1), (0o444, True, 1), (0o444, False, 3)])
def test_a_program_stays_executable_and_a_protected_file_read_only(apps, mode, is_named, names):
    for path in apps.copies:
        path.chmod(mode if path == apps.renamed else 0o644)
    share(apps.renamed.parent if is_named else None, hard_links=True)
    assert (apps.renamed.stat().st_mode & 0o777, apps.renamed.stat().st_nlink) == (mode, names)


def test_a_clone_takes_the_mode_and_date_of_the_file_that_it_replaces(apps, monkeypatch):
    """The way of macOS, with a copy in place of its system call."""
    monkeypatch.setattr(disk, "CLONES_WHOLE_FILES", True)
    monkeypatch.setattr("fetchsafe.runtime.portable.clone", shutil.copy2)
    apps.renamed.chmod(0o600)
    old = apps.renamed.stat()
    assert len(share().shared) == 2
    new = apps.renamed.stat()
    assert (new.st_mode, new.st_mtime_ns, apps.renamed.read_bytes()) == (old.st_mode, old.st_mtime_ns, WEIGHTS)
    assert new.st_ino != old.st_ino and apps.inodes() == 3


def links_below(folder):
    return {path.relative_to(folder): os.readlink(path) for path in folder.rglob("*") if path.is_symlink()}


@pytest.mark.parametrize("kind", ["listed", "unlisted", "cross-repo store"])
def test_a_cache_that_was_copied_through_its_links_gets_them_back(hub, cache, tmp_path, kind):
    repo = hub.add_repo("org/model", FILES)
    blob = (fetchsafe.get("org/model").path / "model.gguf").resolve()
    repo.commit({"README.md": b"# Newer\n"})
    fetchsafe.get("org/model")
    for name in (".fetchsafe", "trees") if kind == "unlisted" else ():
        shutil.rmtree(repo_folder(cache, repo) / name)
    if kind == "cross-repo store":
        name = f"blobs/{(key := repo.blob('model.gguf').xet_hash)[:2]}/{key}"
        write_files(cache, {"blobs/.huggingface-shared-blobs": b"1\n"})
        write_files(cache, {name: WEIGHTS, f"{name}.refs": f"{blob.relative_to(cache).as_posix()}\n"})
        link(blob, f"../../{name}")
    copy = shutil.copytree(cache, tmp_path / "copy")
    report = share(copy, offline=True)
    assert (links_below(copy), read_files(copy)) == (links_below(cache), read_files(cache))
    assert report.bytes_freed == sum((cache / name).stat().st_size for name in links_below(cache))
    assert fetchsafe.audit(copy).ok and not scan_cache_dir(copy).warnings


@pytest.mark.skipif(os.utime not in os.supports_follow_symlinks, reason="a link's date cannot be set")
@pytest.mark.parametrize("is_old", [True, False])
def test_relinking_does_not_change_which_snapshot_is_old(hub, cache, tmp_path, is_old):
    repo = hub.add_repo("org/model", FILES)
    first = fetchsafe.get("org/model").path
    repo.commit({"README.md": b"# Newer\n"})
    second = fetchsafe.get("org/model").path
    copy = shutil.copytree(cache, tmp_path / "copy", ignore=shutil.ignore_patterns(".fetchsafe"))
    os.utime(copy / (first if is_old else second).relative_to(cache), (0, 0))
    share(copy)
    assert len(fetchsafe.clean(copy, old_revisions=True, confirm=True).removed) == is_old


@needs_symlinks
def test_an_edit_a_backup_and_the_copy_of_a_bad_blob_are_not_relinked(hub, cache, tmp_path):
    hub.add_repo("org/model", FILES)
    snapshot = fetchsafe.get("org/model").path
    copy = shutil.copytree(cache, tmp_path / "copy")
    flip(copy / (snapshot / "model.gguf").resolve().relative_to(cache))
    write_files(copy / snapshot.relative_to(cache), {"README.md": b"# Z model\n", "README.orig": FILES["README.md"]})
    before = read_files(copy)
    share(copy)
    assert ([path.name for path in links_below(copy)], read_files(copy)) == (["other.txt"], before)


@pytest.fixture
def mounted(tmp_path, request):
    """The top folder of a new file system on a loop device."""
    program, *options = request.param.split()
    if sys.platform != "linux" or os.geteuid() or not shutil.which(program):
        pytest.skip(f"needs root on Linux, and {program}")
    image, top = tmp_path / "image", tmp_path / "disk"
    with image.open("wb") as file:
        file.truncate(320 * MIB)
    top.mkdir()
    subprocess.run([program, *options, image], check=True, capture_output=True)
    if subprocess.run(["mount", "-o", "loop", image, top], capture_output=True).returncode:
        pytest.skip(f"cannot mount what {program} makes here")
    yield top
    subprocess.run(["umount", "--lazy", top], check=True)
    image.unlink()


def free_space(top):
    subprocess.run(["sync", "--file-system", top], check=True)
    return shutil.disk_usage(top).free


@pytest.mark.slow
@pytest.mark.parametrize("mounted", ["mkfs.btrfs", "mkfs.xfs"], indirect=True)
def test_reflinks_free_the_space_and_keep_the_files_apart(hub, mounted, monkeypatch):
    weights = ollama.gguf(17 * MIB + 100)
    apps = Apps(hub, mounted, monkeypatch, weights)
    free, stats = free_space(mounted), [disk.stat_of(str(path)) for path in apps.copies]
    assert share(hard_links=True).bytes_freed == 2 * len(weights)
    assert free_space(mounted) - free > 33 * MIB
    assert [disk.stat_of(str(path)) for path in apps.copies] == stats
    assert share().status == "listed"
    assert "stored-twice" not in {each.kind for each in fetchsafe.audit(all=True).findings}
    flip(apps.renamed)
    assert [path.read_bytes() == weights for path in apps.copies] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("mounted", ["mkfs.btrfs"], indirect=True)
def test_the_kernel_refuses_a_file_that_changes_after_the_question(hub, mounted, monkeypatch):
    apps = Apps(hub, mounted, monkeypatch)
    report = share(hard_links=True, confirm=lambda *_: flip(apps.renamed) or True)
    assert [(each.path, each.kind) for each in report.findings] == [("mine.gguf", "kept-copy")]
    assert apps.renamed.read_bytes() != WEIGHTS == apps.oldest.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("mounted", ["mkfs.xfs -m reflink=0"], indirect=True)
def test_a_disk_that_shows_its_lack_of_reflinks_only_when_tried(hub, mounted, monkeypatch):
    apps = Apps(hub, mounted, monkeypatch)
    report = share()
    assert (report.shared, apps.inodes()) == ([], 3) and report.hint.endswith("--duplicates --hard-links")
    assert (len(share(hard_links=True).shared), apps.inodes()) == (2, 1)
