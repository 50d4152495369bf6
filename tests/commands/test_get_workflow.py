"""`get -i` with a ComfyUI workflow, which is a stranger's file."""

import json
import os

import pytest

import fetchsafe
from mock_hub import TOKEN, faults
from tests.support.builders import safetensors_bytes
from tests.support.folders import read_files, write_files

VAE, LORA = safetensors_bytes(seed=1), safetensors_bytes(seed=2)
SITE = "https://huggingface.co/org/pack/resolve/main"


def model(directory="vae", name="v.safetensors", url=f"{SITE}/split/vae.safetensors", **more):
    return {"name": name, "url": url, "directory": directory, **more}


def node(*models, **more):
    return {"properties": {"models": list(models)}, **more}


GOOD = model("loras", "sub/l.safetensors", f"{SITE}/lora.safetensors?download=true")


@pytest.fixture
def run(hub, cli, tmp_path):
    hub.add_repo("org/pack", {"split/vae.safetensors": VAE, "lora.safetensors": LORA, "x.py": "print(1)"})

    def run(*models, flags=("--local-dir", "models"), **workflow):
        (tmp_path / "flow.json").write_text(json.dumps({"nodes": [node(*models), None, {}], **workflow}))
        return cli("get", "-i", "flow.json", *flags)

    return run


def held(tmp_path):
    return {name: data for name, data in read_files(tmp_path).items() if "/." not in name and name != "flow.json"}


def test_each_model_lands_in_its_directory_with_its_origin(run, cli, scope, tmp_path):
    scope.add_repo("org/there", {"t.safetensors": VAE})
    there = model("clip", "t.safetensors", "https://modelscope.cn/models/org/there/resolve/master/t.safetensors")
    inner = {"nodes": [node(GOOD, model(url=model()["url"] + "?download=true"), widgets_values=["a\\mine.ckpt", 1])]}
    result = run(model(hash="0" * 64, hash_type="SHA256"), there, definitions={"subgraphs": [inner]})
    assert result.code == 0, result
    names = ("models/vae/v.safetensors", "models/clip/t.safetensors", "models/loras/sub/l.safetensors")
    assert held(tmp_path) == dict(zip(names, (VAE, VAE, LORA), strict=True))
    assert "gives no URL for mine.ckpt" in result.stderr and "another SHA-256" in result.stderr
    assert cli("verify", "models", "--offline").code == 0


@pytest.mark.parametrize(
    "bad",
    [
        model(directory=".."),
        model(directory="vae/../.."),
        model(directory="/absent"),
        model(directory=None),
        model(directory="a/" * 1500),
        model(name="n" * 300 + ".safetensors"),
        model(name="..\\..\\v.safetensors"),
        model(directory="C:"),
        model(directory="~"),
        model(directory=".fetchsafe/files"),
        model(directory=".ssh"),
        model(name="a\0.safetensors"),
        model(name="\ud800.safetensors"),
        model(name=""),
        model("custom_nodes", "x.py", f"{SITE}/x.py"),
        model(url="org/pack"),
        model(url=f"{SITE}/split"),
        model(url=f"{SITE}/*.py"),
        model(url=None),
        "nonsense",
    ],
    ids=lambda bad: ascii(bad)[:70],
)
def test_a_model_that_oversteps_is_not_fetched_and_stops_no_other(run, tmp_path, bad):
    result = run(bad, GOOD)
    assert result.code == 3 and "1 of 2 failed" in result.stderr
    assert held(tmp_path) == {"models/loras/sub/l.safetensors": LORA}


def test_another_host_hears_nothing(run, hub, make_hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    other = make_hub(mirror_of=hub)
    result = run(model(url=f"{other.url}/org/pack/resolve/main/lora.safetensors"))
    assert result.code == 3 and "not fetched vae/v.safetensors" in result.stderr
    assert not other.log.requests() and not hub.log.requests()


@pytest.mark.skipif(os.name == "nt", reason="needs symlinks")
def test_only_the_link_of_a_whole_kind_is_followed(run, tmp_path):
    for name in ("models", "disk", "elsewhere"):
        (tmp_path / name).mkdir()
    for link, target in {"models/vae": "disk", "disk/out": "elsewhere", "models/loras": "unmounted"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert run(model()).code == 0
    assert (tmp_path / "disk/v.safetensors").read_bytes() == VAE
    assert "2 of 2 failed" in run(model("vae/out"), GOOD).stderr
    assert not list((tmp_path / "elsewhere").iterdir()) and not (tmp_path / "unmounted").exists()


@pytest.mark.parametrize("mine", [LORA, VAE[:1000], b""], ids=["other", "cut", "empty"])
def test_a_file_that_is_there_stays_and_the_hint_replaces_it(run, cli, tmp_path, mine):
    write_files(tmp_path, {"models/vae/v.safetensors": mine})
    result = run(model())
    assert result.code == 3 and held(tmp_path) == {"models/vae/v.safetensors": mine}
    assert cli(*result.stderr.partition("keep a copy: fetchsafe ")[2].replace('"', "").split()).code == 0
    assert run(model()).code == 0


def test_not_even_an_earlier_download_is_replaced(run, hub, tmp_path):
    repo = hub.add_repo("org/moving", {"m.safetensors": VAE})
    repo.commit({"m.safetensors": LORA}, branch="refs/pr/1")
    assert run(model(url=hub.file_url(repo, "m.safetensors"))).code == 0
    assert run(model(url=hub.file_url(repo, "m.safetensors", "refs/pr/1"))).code == 3
    assert held(tmp_path) == {"models/vae/v.safetensors": VAE}


def test_a_file_that_appears_during_the_download_stays(run, hub, tmp_path):
    run(model(), flags=("--local-dir", "models", "--dry-run"))
    hub.inject(faults.latency(0.3), file="split/vae.safetensors", times=1)
    path = tmp_path / "models/vae/v.safetensors"

    def save_my_own(event):
        if getattr(event, "phase", None) == "downloading" and not path.exists():
            path.write_bytes(b"mine")

    with pytest.raises(fetchsafe.DiskError, match="left as it is"):
        fetchsafe.get_many(input_file="flow.json", local_dir="models", progress=save_my_own)
    assert path.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("models", "flags", "why"),
    [
        ([model()], (), "need a folder"),
        ([], ("--local-dir", "models"), "gives no model's URL"),
        ([model()], ("--local-dir", "models", "--force-download"), "replaces no file"),
        ([model(), model(url=GOOD["url"])], ("--local-dir", "models"), "both want"),
    ],
)
def test_what_is_refused_beforehand(run, tmp_path, models, flags, why):
    result = run(*models, flags=flags)
    assert result.code == 2 and why in result.stderr and not (tmp_path / "models").exists()
