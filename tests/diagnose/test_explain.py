"""Finding the model in a log, and the verdict on it."""

import json
import shutil

import pytest

import fetchsafe as api
from tests.support import hfd, witness
from tests.support.builders import INDEX, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import repo_folder, snapshot_folder, write_files
from tests.support.hints import words_of

pytestmark = pytest.mark.slow

SHARD = shard_name(2)
ERROR = "safetensors_rust.SafetensorError: Error while deserializing header: MetadataIncompleteBuffer"
TRACEBACK = f"""\
Traceback (most recent call last):
  File "/opt/app/load.py", line 7, in load
    with safe_open(os.path.join(folder, "model.safetensors"), framework="pt") as f:
  File "/opt/app/parts.py", line 9, in read
    state = torch.load(f"{{folder}}/unet/weights.bin")
{ERROR}
"""


@pytest.fixture
def files():
    return sharded_model()


@pytest.fixture
def repo(hub, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return hub.add_repo("org/model", files)


@pytest.fixture
def folder(hub, repo, files, tmp_path):
    return hfd.finished_folder(tmp_path / "my 模型" / "Llama 3", hub, repo, files)


@pytest.fixture
def snapshot(repo):
    return api.get("org/model").path


def flip(path):
    """Damage that only a digest shows."""
    data = path.read_bytes()
    path.resolve().chmod(0o644)
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def serious(report):
    return [(finding.path, finding.kind) for finding in report.findings if finding.severity != "note"]


def assert_decided_by_the_files(logs, shard):
    for log in logs:
        assert serious(report := api.explain(log)) == [], (log, report.findings)
    flip(shard)
    for log in logs:
        assert serious(api.explain(log)) == [(SHARD, "mismatch")], log


def test_a_folder_is_found_however_the_log_names_it(folder):
    lines = [
        f"Model path: {folder}",
        f"Loading {folder} on cuda:0",
        f"python run.py --model_dir={folder} --model_max_length 512",
        'model = AutoModel.from_pretrained("./my 模型/Llama 3")',
        r"Loading model from .\my 模型\Llama 3",
        f"loading weights file {folder / shard_name(1)}",
        f"loading configuration file {folder / 'config.json'}",
        f"Namespace(source='{folder}', output_dir='/absent/out')",
        f"正在加载模型：{folder}，请稍候",
    ]
    assert_decided_by_the_files([f"{line}\n{TRACEBACK}" for line in lines], folder / SHARD)


def test_a_cached_model_is_found_however_the_log_names_it(snapshot, cache):
    below = snapshot.relative_to(cache).as_posix()
    lines = [
        "vllm serve org/model --port 8000",
        "model = AutoModel.from_pretrained('ORG/Model')",
        f"loading weights file {INDEX} from cache at {snapshot / INDEX}",
        f"reading {below}/{SHARD}",
        f"reading ./models/{below}",
        "reading " + f"D:/hf cache/{below}/{SHARD}".replace("/", "\\"),
        f"reading {(snapshot / SHARD).resolve()}",
    ]
    assert_decided_by_the_files([f"{line}\n{TRACEBACK}" for line in lines], snapshot / SHARD)


def test_a_log_is_read_with_colours_prefixes_json_and_other_encodings(folder):
    log = f"Model path: {folder}\n{TRACEBACK}"
    noise = "step 1 loss=0.5 lr=1e-4 tokens/s=1234 waiting for the queue\n"
    logs = [
        "".join(f"\x1b[1;31m{line}\x1b[0m\n" for line in log.splitlines()),
        "".join(f"Loading checkpoint shards: {n}/3\r" for n in range(2)) + log,
        "".join(f"0|worker  | 2025-01-02T03:04:05: [rank0]: {line}\n" for line in log.splitlines()),
        (noise * 17 + log + noise * 30).replace("\n", " "),
        json.dumps({"level": "error", "message": log}),
        f"{log}\nDuring handling of the above exception, another exception occurred:\n\nMemoryError\n",
        log.replace("\n", "\r\n").encode("utf-16"),
        f"加载失败，请检查模型文件是否完整。\n{log}".encode("gbk"),
    ]
    assert {api.explain(each).errors[0].name for each in logs} == {"safetensors-length"}
    assert_decided_by_the_files(logs, folder / SHARD)
    assert serious(api.explain(noise * 170_000 + log + noise * 170_000)) == [(SHARD, "mismatch")]


def test_a_path_with_spaces_survives_any_place_in_an_endless_line(folder):
    for length in range(890, 1010, 12):
        log = f"{'x' * length} Model path: {folder} {TRACEBACK} {'y ' * 2000}".replace("\n", " ")
        assert serious(api.explain(log)) == [], length


def test_a_log_is_read_from_a_pipe(fetchsafe, folder):
    flip(folder / SHARD)
    result = fetchsafe("explain", stdin=f"Model path: {folder}\n{TRACEBACK}".encode())
    assert result.code == 1, result
    assert SHARD in result.stdout


def test_path_names_the_model_and_overrules_the_log(cli, snapshot, tmp_path):
    folder = api.get("org/model", local_dir="model").path
    write_files(tmp_path, {"error.log": f"Model path: /absent/model\n{ERROR}"})
    flip(folder / SHARD)
    paths = [None, folder, folder / shard_name(1), folder / "config.json", "org/model", "absent"]
    codes = [cli("explain", "error.log", *(["--path", path] if path else [])).code for path in paths]
    assert codes == [3, 1, 1, 3, 0, 3]
    assert cli("explain", "absent.log").code == 2


@pytest.mark.parametrize("log", ["", ERROR, b"\x00\xff\x80" * 500], ids=["empty", "error", "binary"])
def test_an_error_alone_is_no_verdict(folder, log):
    report = api.explain(log)
    assert report.exit_code == 3
    assert "--path" in report.hint


def test_an_unknown_error_is_quoted_and_called_unknown(folder):
    report = api.explain(f"Model path: {folder}\nFrobError: the frob is stuck")
    assert report.exit_code == 0
    assert report.answer[-1] == "The error in the log is not one that fetchsafe knows (FrobError: the frob is stuck)."


def test_a_file_that_is_broken_on_the_hub_too_gives_exit_4(hub, files, tmp_path):
    files[SHARD] = files[SHARD][:-10]
    folder = hfd.finished_folder(tmp_path / "model", hub, hub.add_repo("org/broken", files), files)
    report = api.explain(f"Model path: {folder}\n{ERROR}")
    assert report.exit_code == 4
    assert report.answer[0] == f"Your copy is exact, but the original is broken: {SHARD}."


def test_files_without_digests_are_unproven_until_their_repo_is_named(repo, files, folder, tmp_path):
    write_files(tmp_path / "bare", files)
    report = api.explain(f"Model path: ./bare\n{ERROR}")
    assert report.exit_code == 3
    assert "--repo" in report.hint
    assert api.explain(f"Model path: ./bare\n{ERROR}", repo="org/model").exit_code == 0
    assert api.explain(f"Model path: {folder}\n{ERROR}", offline=True).exit_code == 3

    write_files(tmp_path / "bare", {SHARD: files[SHARD][:-10]})
    assert (SHARD, "truncated") in serious(api.explain(f"Model path: ./bare\n{ERROR}", offline=True))


def test_repo_describes_only_the_model_that_needs_it(hub, folder, tmp_path):
    adapter = {"config.json": "{}", "adapter_model.safetensors": safetensors_bytes()}
    hub.add_repo("org/adapter", adapter)
    write_files(tmp_path / "adapter", adapter)
    log = f"--lora ./adapter\nModel path: {folder}\n{ERROR}"

    report = api.explain(log)
    assert report.exit_code == 3
    assert "adapter" in report.hint
    assert api.explain(log, repo="org/adapter").exit_code == 0


def test_explain_checks_sizes_then_the_loading_shard_before_every_byte(repo, files):
    folder = api.get("org/model", local_dir="model").path
    for number in (1, 2):
        flip(folder / shard_name(number))
    log = f"Model path: {folder}\nLoading checkpoint shards: 1/3\n{ERROR}"
    assert serious(api.explain(log)) == [(SHARD, "mismatch")]

    write_files(folder, {shard_name(3): files[shard_name(3)][:-1]})
    events = []
    assert serious(api.explain(log, progress=events.append)) == [(shard_name(3), "truncated")]
    assert not [event for event in events if isinstance(event, api.Progress)]


def test_a_shard_from_a_later_commit_is_no_false_alarm(repo, folder):
    newer = sharded_model(seed=1)
    repo.commit(newer)
    write_files(folder, newer)
    assert api.explain(f"Model path: {folder}\nLoading checkpoint shards: 1/3\n{ERROR}").exit_code == 0


def test_damage_to_a_readme_neither_hides_the_cause_nor_is_taken_for_it(hub, files, tmp_path):
    files["README.md"] = b"# A model\n"
    folder = hfd.finished_folder(tmp_path / "model", hub, hub.add_repo("org/documented", files), files)
    write_files(folder, {"README.md": "# A"})
    assert "not memory" not in api.explain(f"Model path: {folder}\n{ERROR}").answer[0]
    flip(folder / SHARD)
    assert (SHARD, "mismatch") in serious(api.explain(f"Model path: {folder}\n{ERROR}"))


def test_a_healthy_model_does_not_vouch_for_one_that_is_not_here(folder, snapshot, tmp_path):
    (tmp_path / "unmounted").mkdir()
    write_files(tmp_path / "begun", {"README.md": "# Llama"})
    lines = [
        "Model path: /absent/llama",
        "Model path: ./unmounted",
        "Model path: ./begun",
        "Loading /absent/llama",
        "model='/absent/llama', served_model_name=/absent/llama",
        r"--model_dir=D:\models\llama",
        "vllm serve other/model",
        "loading weights file /absent/llama/model.safetensors",
        f"loading weights file {folder / 'pytorch_model.bin'}",
        f"loading weights file {snapshot / 'pytorch_model.bin'}",
        "Error loading lora.safetensors",
        "OSError: /absent/llama does not appear to have a file named config.json",
        "OSError: other/model is not a local folder and is not a valid model identifier",
        f"reading models--other--model/snapshots/{'a' * 40}/model.safetensors",
        f"reading models--org--model/snapshots/{'a' * 40}/{SHARD}",
        f"reading {tmp_path}/models--org--model/snapshots/{snapshot.name}/{SHARD}",
    ]
    healthy = f"Loading tokenizer from {folder}\nmodel_id: org/model\n"
    assert api.explain(healthy + ERROR).exit_code == 0
    logs = [log for line in lines for log in (f"{healthy}{line}\n{ERROR}", f"{line}\n{healthy}{ERROR}")]
    assert [log for log in logs if api.explain(log).exit_code != 3] == []


def test_every_model_of_a_log_is_checked_or_said_not_to_be(hub, repo, files, tmp_path):
    folders = [hfd.finished_folder(tmp_path / f"m{number}", hub, repo, files) for number in range(13)]
    lines = [f"Loading model from {folder}\n" for folder in folders]
    assert api.explain("".join(lines) + ERROR).exit_code == 3

    flip(folders[0] / SHARD)
    report = api.explain("".join(lines[:6]) + ERROR)
    assert report.exit_code == 1
    assert "m0" in report.hint


def test_a_named_file_that_the_repo_lacks_is_not_vouched_for(folder):
    write_files(folder, {"mine.safetensors": safetensors_bytes()})
    assert api.explain(f"Model path: {folder}\n{ERROR}").exit_code == 0
    assert serious(api.explain(f"Loading {folder / 'mine.safetensors'}\n{ERROR}")) == [("mine.safetensors", "unproven")]


def test_a_missing_shard_is_found_by_its_folder(folder):
    (folder / SHARD).unlink()
    report = api.explain(f"FileNotFoundError: No such file or directory: {folder / SHARD}")
    assert serious(report) == [(SHARD, "missing")]


def test_configs_without_weights_are_not_an_intact_model(folder):
    api.get("org/model", "config.json")
    report = api.explain(f"vllm serve org/model\n{ERROR}")
    assert (report.exit_code, report.hint) == (3, "fetchsafe get org/model --weights auto")

    both = f"Loading tokenizer from org/model\nModel path: {folder}\n"
    assert api.explain(both + ERROR).exit_code == 0
    assert api.explain(both + "LocalEntryNotFoundError").exit_code == 3


def test_other_absent_things_do_not_cloud_the_verdict(folder):
    log = f"""\
Model path: {folder}
checkpoint=N/A --output_dir /absent/out
Loading /absent/settings.yaml
    save_file(weights, '/absent/out/rank0.safetensors')
FileNotFoundError: [Errno 2] No such file or directory: '/absent/prompts.jsonl'
"""
    assert serious(api.explain(log)) == []


def test_what_a_program_wrote_and_could_not_read_is_checked(folder, tmp_path):
    write_files(tmp_path / "merged", {"config.json": "{}", "model.safetensors": safetensors_bytes()[:-1]})
    report = api.explain(f"Model path: {folder}\nSaving to ./merged\n{ERROR}")
    assert ("model.safetensors", "truncated") in serious(report)


def test_the_cache_that_the_log_names_is_the_one_checked(repo, snapshot, cache, tmp_path):
    shutil.copytree(repo_folder(cache, repo), repo_folder(tmp_path / "other", repo))
    named = snapshot_folder(tmp_path / "other", repo) / SHARD
    flip(named)
    assert api.explain(f"model_id: org/model\nreading {named}\n{ERROR}").exit_code == 1


def test_nothing_in_a_log_is_run_contacted_or_obeyed(hub, make_hub, cli, repo, folder, tmp_path):
    bystander = make_hub(mirror_of=hub)
    url = bystander.file_url(repo, SHARD)
    log = f"HF_ENDPOINT={bystander.url}\nGET {url}\n--endpoint {bystander.url} --model {url}\n$(touch ran)\n"
    write_files(tmp_path, {"error.log": f"{log}Model path: {folder}\nOddError: \x1b]0;title\x07[bold]\x08{url}"})

    result = cli("explain", "error.log")

    assert result.code == 0, result
    assert not bystander.log.requests()
    assert not (tmp_path / "ran").exists()
    assert not {"\x1b", "\x08"} & set(result.stdout)


SINGLE = {
    "config.json": b"{}",
    "tokenizer.json": b'{"a": 1}',
    "modeling_own.py": b"pass\n",
    "model.safetensors": safetensors_bytes(seed=1),
    "pytorch_model.bin": b"raw",
    "onnx/w.safetensors": safetensors_bytes(seed=2),
}
NO_SUCH_FILE = "FileNotFoundError: [Errno 2] No such file or directory: '{}'"
NO_WEIGHTS = "OSError: Error no file named model.safetensors, or pytorch_model.bin, found in directory {}."
NOT_NAMED = "OSError: {} does not appear to have a file named config.json. Checkout 'https://hf.co/x' for files."
NO_CONFIG = "ValueError: Unrecognized model in {}. Should have a `model_type` key in its config.json."
NO_TOKENIZER = "OSError: Can't load tokenizer for '{}'. If you were trying to load it from"


@pytest.fixture(params=["folder", "cache"])
def by_hf(request, hub, cache, tmp_path, monkeypatch):
    """Downloads with the real library, which records no selection."""
    monkeypatch.chdir(tmp_path)

    def download(files, **options):
        repo = hub.add_repo("org/other", files)
        if request.param == "folder":
            witness.download(hub, repo, tmp_path / "my model", **options)
            return tmp_path / "my model"
        witness.download(hub, repo, None, **options)
        return snapshot_folder(cache, repo)

    return download


def assert_lacks_and_is_mended(cli, log, model, name, files):
    for path in (None, model):
        report = api.explain(log, path=path)
        assert (report.exit_code, serious(report)) == (3, [(name, "nothing-there")]), report
        assert name in report.answer[0]
    assert cli(*(word.strip('"') for word in words_of(report.hint)[1:])).code == 0
    assert (model / name).read_bytes() == files[name]
    assert [api.explain(log, path=path).exit_code for path in (None, model)] == [0, 0]


@pytest.mark.parametrize(
    ("line", "gone"),
    [
        (NO_SUCH_FILE.format("{}/config.json"), ["config.json"]),
        (NO_SUCH_FILE.format("{}/modeling_own.py"), ["modeling_own.py"]),
        (NO_SUCH_FILE.format("{}/onnx/w.safetensors"), ["onnx/w.safetensors"]),
        (NOT_NAMED, ["config.json"]),
        (NO_CONFIG, ["config.json"]),
        (NO_TOKENIZER, ["tokenizer.json"]),
        (NO_WEIGHTS, ["model.safetensors", "pytorch_model.bin"]),
    ],
)
def test_an_absent_file_that_the_log_misses_is_named_and_fetched(cli, by_hf, line, gone):
    model = by_hf(SINGLE)
    for name in gone:
        (model / name).unlink()
    assert_lacks_and_is_mended(cli, line.format(model), model, gone[0], SINGLE)


@pytest.mark.parametrize("gone", ["*.index.json", "model*"])
def test_an_absent_index_is_fetched_with_its_shards(cli, by_hf, files, gone):
    model = by_hf(files)
    for path in list(model.glob(gone)):
        path.unlink()
    assert_lacks_and_is_mended(cli, NO_WEIGHTS.format(model), model, INDEX, files)
    assert (model / SHARD).exists()


def test_weights_that_are_gone_are_missed_whatever_the_log_says(cli, by_hf):
    model = by_hf(SINGLE)
    (model / "pytorch_model.bin").unlink()
    assert api.explain("boom", path=model).exit_code == 0
    (model / "model.safetensors").unlink()
    assert_lacks_and_is_mended(cli, f"Model path: {model}\nboom", model, "model.safetensors", SINGLE)


def test_a_subset_is_no_fault_when_the_error_has_another_cause(by_hf):
    model = by_hf(SINGLE, allow_patterns=["config.json", "onnx/*"])
    lines = [
        "CUDA out of memory",
        NO_SUCH_FILE.format(model / "generation_config.json"),
        NO_SUCH_FILE.format(model / "prompts.txt"),
        "loading file tokenizer.json from cache at None\nCUDA out of memory",
        'CUDA out of memory\n    f"Error no file named {name} found in directory {path}."',
    ]
    for line in lines:
        assert [serious(api.explain(f"Model path: {model}\n{line}", path=path)) for path in (None, model)] == [[], []]
    report = api.explain(f"Model path: {model}\nCUDA out of memory")
    assert "tokenizer.json" in report.answer[0]
    assert "will not help" not in report.answer[0]


def test_a_repo_id_stands_for_the_snapshot_of_main(hub, tmp_path):
    repo = hub.add_repo("org/other", SINGLE)
    api.get("org/other")
    repo.commit({"config.json": b'{"new": 1}'})
    witness.download(hub, repo, None, allow_patterns=["model.safetensors"])
    assert serious(api.explain(NOT_NAMED.format("org/other"))) == [("config.json", "nothing-there")]


def test_path_finds_the_absent_file_of_a_log_from_another_machine(by_hf):
    model = by_hf(SINGLE, ignore_patterns=["config.json"])
    report = api.explain(NO_SUCH_FILE.format(r"D:\\models\\m\\config.json"), path=model)
    assert serious(report) == [("config.json", "nothing-there")]


def test_without_a_listing_an_absent_file_is_still_no_proof(by_hf, tmp_path, cache):
    model = by_hf(SINGLE)
    (model / "config.json").unlink()
    for trees in [*tmp_path.rglob("trees"), *cache.rglob("trees")]:
        shutil.rmtree(trees)
    assert api.explain(NO_CONFIG.format(model), path=model, offline=True).exit_code == 3


@pytest.mark.parametrize("line", [NO_WEIGHTS, NOT_NAMED, NO_CONFIG])
def test_the_words_of_an_error_are_not_taken_for_a_path(line):
    report = api.explain(line.format("/absent/llama"))
    assert [finding.detail for finding in report.findings] == ["the log names /absent/llama, which is not here"]


def test_a_damaged_file_that_the_repo_lacks_is_not_offered_a_repair(folder, files):
    write_files(folder, {"model.safetensors": safetensors_bytes()[:1000]})
    report = api.explain(f"Model path: {folder}\n{ERROR}")
    assert (report.exit_code, report.bytes_to_fetch) == (1, 0)
    assert report.answer[1] == "Not among the repo's files, so no repair can fetch it: model.safetensors."
    assert "repair" not in report.hint

    write_files(folder, {SHARD: files[SHARD][:-10]})
    assert api.explain(f"Model path: {folder}\n{ERROR}").hint.startswith("fetchsafe repair")
