import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchsafe.core.model import RepoId
from fetchsafe.diagnose.logs import CachedPath, read_log

COMMIT = "0123456789abcdef" * 2 + "01234567"
SHORT_SHARD = """\
Model path: /data/my models/Llama-3
Downloading shards: 100%|██████████| 30/30
Loading checkpoint shards:  50%|█████     | 15/30\rLoading checkpoint shards:  53%|█████▎    | 16/30 [00:32]
Traceback (most recent call last):
  File "/srv/app/load.py", line 9, in <module>
    model = AutoModel.from_pretrained(path)
  File "/srv/env/lib/python3.11/site-packages/transformers/modeling_utils.py", line 503, in load_state_dict
    with safe_open(checkpoint_file, framework="pt") as f:
safetensors_rust.SafetensorError: Error while deserializing header: MetadataIncompleteBuffer
"""
ROOT = "C:\\Users\\Li Ming\\.cache\\huggingface\\hub"
CHECKPOINT = f"{ROOT}\\models--org--name\\snapshots\\{COMMIT}\\pytorch_model.bin"
CHAIN = f"""\
loading weights file {CHECKPOINT}
Traceback (most recent call last):
  File "C:\\Python\\lib\\zipfile.py", line 1441, in getinfo
    raise KeyError('There is no item named %r in the archive' % name)
KeyError: "There is no item named 'archive/data/0' in the archive"

During handling of the above exception, another exception occurred:

UnicodeDecodeError: 'gbk' codec can't decode byte 0x80 in position 64: illegal multibyte sequence

During handling of the above exception, another exception occurred:

MemoryError
"""


def powershell(text):
    lines = [line[at : at + 79] for line in text.splitlines() for at in range(0, len(line) or 1, 79)]
    return "\r\n".join([*lines, "    + FullyQualifiedErrorId : NativeCommandError"]).encode("utf-16")


FORMS = {
    "plain": str.encode,
    "coloured": lambda text: text.replace("Error", "\x1b[1;31mError\x1b[0m").replace("\n", "\x1b[K\r\n").encode(),
    "prefixed": lambda text: textwrap.indent(text, "0|app  | 2024-05-01T10:00:00 [rank0]: ").encode(),
    "one line": lambda text: " ".join(text.splitlines()).encode(),
    "json": lambda text: json.dumps({"log": text}).encode(),
    "gbk": lambda text: ("正在加载，请稍候。\n" + text).encode("gbk"),
    "powershell": powershell,
    "buried": lambda text: ("step 1 loss 0.5\n" * 9000 + text + "step 2 loss 0.4\n" * 9000).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_clues_to_a_cut_shard_survive_every_form_of_log(form):
    clues = read_log(FORMS[form](SHORT_SHARD))
    assert "/data/my models/Llama-3" in clues.paths
    assert not [path for path in clues.paths if ".py" in path or "site-packages" in path]
    assert clues.shards_loaded == (16, 30)
    assert [error.name for error in clues.errors] == ["safetensors-length"]
    assert clues.last_exception.startswith("safetensors_rust.SafetensorError: Error while")


@pytest.mark.parametrize("form", FORMS)
def test_the_root_cause_of_chained_errors_comes_first_in_every_form_of_log(form):
    clues = read_log(FORMS[form](CHAIN))
    assert clues.cached[0] == CachedPath(RepoId("org/name"), COMMIT, "pytorch_model.bin", None, ROOT)
    assert CHECKPOINT in clues.paths
    assert clues.errors[0].name == "zip-record-missing"
    assert clues.missing_record == "archive/data/0"
    assert clues.last_exception == "MemoryError"


def test_a_traceback_that_ends_in_the_weight_map_points_to_the_index():
    clues = read_log(b"""Model path: ./Meta-Llama-3-70B
Traceback (most recent call last):
  File "convert.py", line 40, in load
    weight_map = json.load(f)["weight_map"]
  File "/usr/lib/python3.10/json/decoder.py", line 353, in raw_decode
""")
    assert clues.paths == ["./Meta-Llama-3-70B"]
    assert clues.errors[0].name == "index-json"
    assert clues.last_exception is None


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("python convert.py --model_dir=./Qwen-7B --out x", "./Qwen-7B"),
        ("python run.py --model-path 'my model' --fast", "my model"),
        ("llama-cli -m weights/a.Q4_0.gguf -p hi", "weights/a.Q4_0.gguf"),
        ('AutoModel.from_pretrained("local-copy", dtype=x)', "local-copy"),
        ("Namespace(model='/m/a b', seed=0)", "/m/a b"),
        ("OSError: [Errno 2] No such file: 'D:\\\\new\\\\config.json'", "D:\\new\\config.json"),
        ("Model path: D:\\new models\\x", "D:\\new models\\x"),
        ("Model path: \\\\nas\\share\\x", "\\\\nas\\share\\x"),
        ("模型路径：/数据/通义 千问，加载失败。", "/数据/通义 千问"),
        ("无法读取model.safetensors文件", "model.safetensors"),
        ("could not read model-00002-of-00003.safetensors.", "model-00002-of-00003.safetensors"),
        ("using /opt/m (copy)/x.gguf now", "/opt/m (copy)/x.gguf"),
        ("no file named x found in directory /opt/llama.", "/opt/llama"),
    ],
)
def test_paths_are_found_however_logs_write_them(line, path):
    assert path in read_log(line.encode()).paths[:4]


def test_each_cut_of_a_path_with_spaces_is_offered_longest_first():
    assert read_log(b"Model path: /a/b c d").paths == ["/a/b c d", "/a/b c", "/a/b"]


def test_the_file_in_the_error_comes_before_those_that_loaded():
    assert read_log(b"Error: failed to read /m/b.gguf\nloaded /m/a.gguf\n").paths[:2] == ["/m/b.gguf", "/m/a.gguf"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"in models--gpt2/snapshots/{COMMIT}/a/b.bin: bad", CachedPath(RepoId("gpt2"), COMMIT, "a/b.bin")),
        (f"'/c/datasets--a--b/blobs/{COMMIT}'", CachedPath(RepoId("a/b", "dataset"), blob=COMMIT, root="/c")),
        (f"at hub/models--a--b/snapshots/{COMMIT}/../x", CachedPath(RepoId("a/b"), COMMIT, root="hub")),
    ],
)
def test_a_cache_path_in_a_log_gives_repo_commit_and_file(line, expected):
    assert read_log(line.encode()).cached == [expected]


@pytest.mark.parametrize(
    "line",
    [
        "404 for url: https://huggingface.co/org/name/resolve/main/config.json.",
        "vllm serve org/name --port 80",
        "OSError: org/name does not appear to have a file named x",
        "see https://github.com/a/b; Can't load tokenizer for 'org/name'.",
    ],
)
def test_repo_ids_are_found_in_a_log(line):
    assert read_log(line.encode()).repo_ids[0] == "org/name"


@pytest.mark.parametrize("piece", ["/a ", "'", "Error: ", "\x1b[", "model: x.bin ", "models--a", "\\", "shard "])
def test_an_endless_line_gives_bounded_clues(piece):
    clues = read_log(piece.encode() * 200_000)
    assert len(clues.paths) <= 200
    assert all(len(text) <= 700 for text in [*clues.paths, clues.last_exception or ""])


@settings(derandomize=True)
@given(st.binary(max_size=20), st.integers(0, len(CHAIN)), st.integers(0, len(CHAIN)))
def test_any_fragment_of_a_log_is_read_without_an_exception(noise, start, end):
    clues = read_log(CHAIN[start:end].encode() + noise)
    assert all(clues.paths)
    assert (clues.last_exception or "").isprintable()
