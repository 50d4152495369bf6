"""hfd.sh's command line."""

import pytest

from mock_hub import TOKEN, Virtual, faults
from tests.support.builders import KIB, MIB, random_bytes, safetensors_bytes, sharded_model
from tests.support.folders import assert_holds, read_files

NAMES = ["a.json", "a.jsonl", "axjson", "vae/x.txt", "old_vae/x.txt", "m-Q4_K_M.txt", "m-q4_k_m-2.txt"]


def test_the_default_folder_is_the_name_without_its_owner(hub, cli, tmp_path, cache):
    files = sharded_model()
    hub.add_repo("org/model", files)

    result = cli("hfd", "org/model")

    assert (result.code, result.stdout.strip()) == (0, str(tmp_path / "model")), result
    assert_holds(tmp_path / "model", files)
    assert not cache.exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--include", "*.json"], ["a.json", "a.jsonl"]),
        (["--include", "vae/*"], ["vae/x.txt", "old_vae/x.txt"]),
        (["--include", "Q4_K_M", "^vae"], ["m-Q4_K_M.txt", "vae/x.txt"]),
        (["--include", "json", "vae", "--exclude", "old", "jsonl", "-x", "2"], ["a.json", "axjson", "vae/x.txt"]),
        (["--exclude", "*.txt", "--exclude", "json$"], ["a.jsonl"]),
        (["--include", "", "--exclude", "", "--revision", "", "--local-dir", "", "--hf_token", ""], NAMES),
        (["--include", "--tool", "wget"], NAMES),
    ],
)
def test_patterns_match_anywhere(hub, cli, tmp_path, flags, expected):
    hub.add_repo("org/model", {name: f'"{name}"' for name in NAMES})
    result = cli("hfd", "org/model", *flags)
    assert result.code == 0, result
    assert sorted(read_files(tmp_path / "model")) == sorted(expected)


@pytest.mark.parametrize(
    "flags", [["--include", "nothing"], ["--include", "(a"], ["-x", "0"], ["-j", "many"], ["--tool", "curl"]]
)
def test_a_wrong_command_line_fetches_nothing(hub, cli, flags):
    hub.add_repo("org/model", sharded_model())
    assert cli("hfd", "org/model", *flags).code == 2
    assert hub.log.bytes_served() == 0


def test_a_dataset_at_a_revision_in_a_named_folder(hub, cli, tmp_path):
    repo = hub.add_repo("org/data", {"train/a.txt": "old"}, type="dataset")
    repo.tag("v1", repo.head)
    repo.commit({"train/a.txt": "newer"})

    result = cli("hfd", "org/data", "--dataset", "--revision", "v1", "--local-dir", "my data", "--tool", "aria2c")

    assert result.code == 0, result
    assert_holds(tmp_path / "my data", {"train/a.txt": "old"})


@pytest.mark.parametrize("by_flag", [True, False])
def test_the_token_opens_a_gated_repo_and_is_kept_nowhere(hub, cli, tmp_path, monkeypatch, by_flag):
    files = sharded_model()
    hub.add_repo("org/model", files, gated=True)
    assert cli("hfd", "org/model").code == 3

    monkeypatch.setenv("HF_TOKEN", "hf_stale" if by_flag else TOKEN)
    result = cli("hfd", "org/model", *(["--hf_username", "me", "--hf_token", TOKEN] if by_flag else []))

    assert result.code == 0, result
    assert_holds(tmp_path / "model", files)
    assert TOKEN not in result.stdout + result.stderr
    assert not any(TOKEN.encode() in data for data in read_files(tmp_path, ignore=()).values())
    assert not hub.log.authorized("cdn")


@pytest.mark.parametrize(
    ("flags", "most"), [(["-x", "1", "-j", "1"], 1), (["-x", "1", "-j", "2"], 2), (["-j", "1"], 4)]
)
def test_x_and_j_cap_the_connections(hub, cli, flags, most):
    hub.add_repo("org/model", {f"{number}.dat": random_bytes(32 * KIB, number) for number in range(8)})
    hub.inject(faults.stall(after=KIB, seconds=0.03))
    assert cli("hfd", "org/model", *flags).code == 0
    assert hub.log.peak_transfers <= most


def test_x_caps_the_connections_to_one_file(hub, cli):
    hub.add_repo("org/model", {"big.dat": Virtual(96 * MIB)})
    assert cli("hfd", "org/model", "-x", "1").code == 0
    assert hub.log.peak_transfers == 1


def test_the_flags_that_its_hints_name_are_accepted(hub, cli, tmp_path):
    files = {"model.safetensors": safetensors_bytes()[:-1]}
    hub.add_repo("org/model", files | {"pytorch_model.bin": random_bytes(4 * KIB)})
    assert cli("hfd", "org/model", "--weights", "auto").code == 4
    assert cli("hfd", "org/model", "--weights", "auto", "--allow-broken-upstream", "--no-space-check").code == 0
    assert_holds(tmp_path / "model", files)


def test_it_follows_hf_endpoint_and_needs_no_other_program(hub, make_hub, fetchsafe, tmp_path):
    files, mirror = sharded_model(), make_hub(prefix="/hf")
    mirror.add_repo("org/model", files)

    result = fetchsafe("hfd", "org/model", "--tool", "aria2c", env={"PATH": str(tmp_path), "HF_ENDPOINT": mirror.url})

    assert result.code == 0, result
    assert_holds(tmp_path / "model", files)
    assert not hub.log.requests()
