"""Exit 0 needs the failing file, a log without a path is searched for, and the files overrule stock advice."""

import hashlib
import io
import json
import os
import struct

import pytest

import fetchsafe as api
from tests.diagnose.test_explain import ERROR, serious
from tests.diagnose.test_explain_reports import failure_of
from tests.formats.specimens import gguf_file, sentencepiece_file
from tests.support import witness
from tests.support.builders import random_bytes, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import write_files
from tests.support.hints import words_of

pytestmark = pytest.mark.slow

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 5000\n".encode()
TABLE = "data/test-00000-of-00001.parquet"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(hub):
    hub.add_repo("org/model", sharded_model())
    return api.get("org/model", local_dir="healthy").path


def follow(cli, report):
    assert cli(*(word.strip('"') for word in words_of(report.hint)[1:])).code == 0


def cut(path, by=10):
    path.resolve().chmod(0o644)
    path.write_bytes(path.read_bytes()[:-by])


def parquet_failure(source):
    parquet = pytest.importorskip("pyarrow.parquet")
    return failure_of(lambda: parquet.read_table(source))


def splits(count=3):
    def one(number):
        keys = [("split.no", 2, struct.pack("<H", number)), ("split.count", 2, struct.pack("<H", count))]
        return gguf_file([(f"t{number}", (8,), 0, 32)], keys)

    return {f"tiny-Q8_0-{number + 1:05d}-of-{count:05d}.gguf": one(number) for number in range(count)}


@pytest.mark.parametrize("is_named", [True, False])
def test_a_healthy_model_does_not_vouch_for_a_dataset(model, tmp_path, is_named):
    write_files(tmp_path / "quiz", {TABLE: POINTER})
    failure = parquet_failure(f"quiz/{TABLE}" if is_named else io.BytesIO(POINTER))
    for log in (failure, f"Model path: {model}\n{failure}"):
        report = api.explain(log)
        assert (report.exit_code, report.errors[0].name) == (1, "parquet-footer")
        assert [kind for _, kind in serious(report)] == ["lfs-pointer"]
    assert api.explain(failure, path=model).exit_code == 3
    (tmp_path / "quiz" / TABLE).unlink()
    assert api.explain(f"Model path: {model}\n{failure}").exit_code == 3


def test_a_data_file_that_is_broken_on_the_hub_is_named(hub, cli):
    hub.add_repo("org/quiz", {TABLE: POINTER, "README.md": "Quiz"}, type="dataset")
    fetched = cli("get", "datasets/org/quiz", "--local-dir", "quiz")
    assert (fetched.code, "git-lfs pointer" in fetched.stderr) == (0, True), fetched
    for path in ("quiz", None):
        report = api.explain(parquet_failure(io.BytesIO(POINTER)), path=path)
        assert (report.exit_code, serious(report)) == (4, [(TABLE, "lfs-pointer")])


def test_the_first_split_does_not_vouch_for_the_others(hub, cli, tmp_path):
    files = splits()
    first, second, third = files
    hub.add_repo("org/tiny", files)
    write_files(tmp_path, {first: files[first]})
    log = f"llama_model_load: error loading model: failed to load GGUF split from {second}"
    for options in ({}, {"path": first}, {"repo": "org/tiny"}, {"path": first, "repo": "org/tiny"}):
        report = api.explain(log, **options)
        assert report.exit_code == 1
        assert {(second, "missing"), (third, "missing")} <= set(serious(report))
    follow(cli, report)
    assert api.explain(log, path=first).exit_code == 0
    cut(tmp_path / third)
    assert serious(api.explain(log, path=first)) == [(third, "truncated")]


def test_gguf_splits_that_were_joined_with_cat_are_named_as_the_cause(tmp_path):
    write_files(tmp_path, {"all.gguf": b"".join(splits().values())})
    report = api.explain("llama_model_load: error loading model: invalid split file: all.gguf")
    assert (report.exit_code, serious(report)) == (1, [("all.gguf", "broken-set")])
    assert "joined" in report.answer[1]
    assert report.hint.startswith("load the first split")


def test_an_ollama_blob_that_the_log_names_is_checked(home):
    data = gguf_file()
    digest = hashlib.sha256(data).hexdigest()
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}", "size": len(data)}
    config = {"digest": f"sha256:{hashlib.sha256(b'{}').hexdigest()}", "size": 2}
    manifest = json.dumps({"schemaVersion": 2, "config": config, "layers": [layer]})
    files = {f"blobs/sha256-{digest}": data, f"blobs/{config['digest'].replace(':', '-')}": b"{}"}
    store = write_files(home / "store", files | {"manifests/registry.ollama.ai/library/tiny/latest": manifest})
    blob = store / "blobs" / f"sha256-{digest}"
    for log in (f'level=ERROR msg="load failed" model={blob}', f"invalid file magic in {blob}"):
        blob.write_bytes(data)
        assert api.explain(log).exit_code == 0
        blob.write_bytes(data[:-1] + b"\1")
        assert api.explain(log).exit_code == 1


@pytest.mark.parametrize("line", ["12:00:01-1 INFO Loading org_model...", '12:00:01-1 INFO     Loading "org_model"'])
def test_a_model_that_text_generation_webui_names_is_found_under_models(hub, line):
    hub.add_repo("org/model", sharded_model())
    api.get("org/model", local_dir="models/org_model")
    assert api.explain(f"{line}\n{ERROR}").exit_code == 0


def test_a_repo_is_looked_for_in_the_cache_that_the_log_names(hub, tmp_path):
    hub.add_repo("org/model", sharded_model())
    snapshot = api.get("org/model", cache_dir=tmp_path / ".elsewhere").path
    setting = f"download_dir='{tmp_path / '.elsewhere'}'"
    assert api.explain(f"model='org/model', {setting}\n{ERROR}").exit_code == 0
    cut(snapshot / shard_name(1))
    assert api.explain(f"{setting}\n{ERROR}").exit_code == 1


def test_a_search_is_guided_by_format_progress_and_recent_use(hub, model):
    assert (report := api.explain(ERROR)).exit_code == 3
    assert "found no damage that fits" in report.answer[1]
    for count in (2, 4):
        hub.add_repo(f"org/of{count}", sharded_model(count))
        shard = api.get(f"org/of{count}").path / shard_name(2, count)
        cut(shard)
        os.utime(shard, (count * 1e8, count * 1e8))
    assert serious(api.explain(ERROR)) == [(shard_name(2, 4), "truncated")]
    assert serious(api.explain(f"Loading checkpoint shards: 1/2\n{ERROR}")) == [(shard_name(2, 2), "truncated")]
    others = [
        f"Loading checkpoint shards: 1/3\n{ERROR}",
        "Error while deserializing header: HeaderTooLarge",
        "PytorchStreamReader failed reading zip archive: failed finding central directory",
        "CUDA out of memory",
        f"Model path: /absent/model\n{ERROR}",
        f"Error loading lora.safetensors\n{ERROR}",
    ]
    assert [log for log in others if api.explain(log).exit_code != 3] == []


def test_path_does_not_vouch_for_another_file_than_the_log_names(model, tmp_path):
    copy, cached = api.get("org/model", local_dir="copy").path, api.get("org/model").path
    one, elsewhere = shard_name(1), "/on/another/machine"

    def code(named, path):
        return api.explain(f"loading weights file {named}\n{ERROR}", path=path).exit_code

    for named in copy / one, cached / one, f"{elsewhere}/adapter_model.safetensors":
        assert [code(named, model), code(named, model / one)] == [3, 3]
    for named in model / one, f"healthy/{shard_name(2)}", f"{elsewhere}/{one}":
        assert [code(named, model), code(named, model / one)] == [0, 0]
    assert code(cached / one, "org/model") == 0


def test_a_healthy_model_does_not_vouch_for_an_unnamed_adapter(model, tmp_path):
    logs = [f"Model path: {model}\n{ERROR}", f"loading weights file {model / shard_name(1)}\n{ERROR}"]
    adapter = write_files(tmp_path / "lora", {"adapter_model.safetensors": safetensors_bytes()})
    assert [api.explain(log).exit_code for log in logs] == [0, 0]
    cut(adapter / "adapter_model.safetensors")
    for log in logs:
        report = api.explain(log)
        assert (report.exit_code, serious(report)) == (1, [("adapter_model.safetensors", "truncated")])
    assert api.explain(logs[0], path=model).exit_code == 0


@pytest.mark.parametrize(
    ("name", "data", "line"),
    [
        ("tokenizer.model", sentencepiece_file(), "RuntimeError: Internal: could not parse ModelProto from x"),
        ("model.bin", random_bytes(9000), "RuntimeError: File model.bin is incomplete: failed to read a buffer"),
    ],
    ids=["sentencepiece", "ctranslate2"],
)
def test_other_readers_errors_lead_to_their_files(hub, name, data, line):
    hub.add_repo("org/other", {"config.json": "{}", name: data})
    path = api.get("org/other").path / name
    assert api.explain(line).exit_code == 3
    cut(path, by=3)
    assert serious(api.explain(line)) == [(name, "truncated")]


def test_the_config_that_vllm_misses_is_named(hub, tmp_path):
    witness.download(hub, hub.add_repo("org/model", sharded_model()), tmp_path / "m", ignore_patterns=["config.json"])
    report = api.explain(f"ValueError: Invalid repository ID or local directory specified: '{tmp_path / 'm'}'.")
    assert (report.errors[0].name, serious(report)) == ("vllm-no-config", [("config.json", "nothing-there")])


def test_a_newer_commit_that_mends_the_file_is_offered(hub, cli):
    files = sharded_model()
    repo = hub.add_repo("org/model", files | {shard_name(2): files[shard_name(2)][:-9]})
    folder = api.get("org/model", local_dir="model", allow_broken_upstream=True).path
    log = f"Model path: {folder}\n{ERROR}"
    assert "will not help" in api.explain(log).hint
    repo.commit(files)
    report = api.explain(log)
    assert report.exit_code == 4
    assert report.answer[1] == f"A newer commit, {repo['main'].sha[:8]}, replaces {shard_name(2)}."
    follow(cli, report)
    assert api.explain(log).exit_code == 0


@pytest.mark.parametrize("key", ["'\\x88'", "'<'"])
def test_a_whole_file_with_the_wrong_extension_is_to_be_renamed(tmp_path, key):
    write_files(tmp_path, {"art.ckpt": safetensors_bytes()})
    report = api.explain(f"Loading weights from {tmp_path / 'art.ckpt'}\nUnpicklingError: invalid load key, {key}.")
    assert "art.ckpt is a whole safetensors file" in report.answer[1]
    assert report.hint == "rename it to art.safetensors"
    assert "web page" not in " ".join(report.answer)


def test_a_request_for_a_file_that_the_repo_lacks_lists_its_weights(hub):
    hub.add_repo("org/tiny", {"config.json": "{}", "tiny.gguf": gguf_file()})
    folder = api.get("org/tiny", local_dir="tiny").path
    report = api.explain(f"OSError: Error no file named model.safetensors found in directory {folder}.")
    assert "org/tiny has no model.safetensors" in report.answer[1]
    assert "tiny.gguf" in report.answer[1]
    assert not any(word in " ".join([*report.answer, report.hint]) for word in ("offline", "still running"))


def test_a_folder_without_weights_is_named_as_the_cause(tmp_path):
    folder = write_files(tmp_path / "begun", {"config.json": "{}"})
    report = api.explain(f"OSError: Error no file named model.safetensors found in directory {folder}.")
    assert (report.exit_code, report.answer[1]) == (3, f"{folder} holds no weights.")


def test_a_damage_error_with_intact_files_points_to_another_copy(model):
    log = f"Model path: {model}\n{ERROR}"
    intact = " ".join(api.explain(log).answer)
    assert "cannot have given that error" in intact
    assert "Usually" not in intact
    write_files(model, {"config.json": "{"})
    assert api.explain(log).answer[0].endswith("The error may have another cause as well.")


def test_online_no_hint_speaks_of_being_offline(model):
    write_files(model, {"mine.safetensors": safetensors_bytes()})
    report = api.explain(f"Loading {model / 'mine.safetensors'}\n{ERROR}")
    assert report.exit_code == 3
    assert "line" not in report.hint


def test_a_file_in_lm_studios_layout_is_proven_by_its_path(hub, home):
    hub.add_repo("org/tiny", {"tiny.gguf": gguf_file()})
    folder = write_files(home / ".lmstudio" / "models" / "org" / "tiny", {"tiny.gguf": gguf_file()})
    assert api.explain(f"error loading model: failed to load model from {folder / 'tiny.gguf'}").exit_code == 0
