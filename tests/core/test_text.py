import os
import random
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchsafe.core.text import decode_text, decode_user_text, printable, shell_word

UNICODE_ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("decode", [decode_text, decode_user_text])
@pytest.mark.parametrize("encoding", UNICODE_ENCODINGS)
@pytest.mark.parametrize("text", ["a = 1\n", "模型路径：一个文件夹里的全部权重 D:\\x\n", "café 🤗\nsecond\n"])
def test_unicode_with_a_mark_is_read(decode, encoding, text):
    assert decode(("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)) == text
    assert decode(text.encode()) == text


@pytest.mark.parametrize(
    ("decode", "encoding"),
    [(decode_text, encoding) for encoding in [*UNICODE_ENCODINGS, "utf-8-sig", "utf-16"]]
    + [
        (decode_user_text, encoding)
        for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    ],
)
def test_hashes_and_short_ascii_lines_are_decoded_in_any_unicode_encoding(decode, encoding):
    hashes = [random.Random(seed).randbytes(20).hex() for seed in range(20)]
    # Ten signs are too few for a guess at a wide encoding that has no mark.
    like_escapes = [] if decode is decode_user_text and encoding.endswith("e") else ["org/m~{x~}", "a+b +AGE-"]
    for line in [*hashes, "main", *like_escapes, "# coding: gbk", "connections=4", 'mirrors=["http://a:1"]']:
        assert decode(line.encode(encoding)) == line
        assert decode(f"{line}\r\n".encode(encoding)) == f"{line}\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("加载模型失败：D:\\模型\\通义千问", "gbk"),
        ("path = 'D:/模型'", "gbk"),
        ("Loading: 50%|█████     | 1/2", "gbk"),
        ("C:\\Users\\Müller\\Modèles – größe", "cp1252"),
        ("café", "cp1252"),
        ("name = 'José'", "cp1252"),
    ],
)
def test_legacy_encodings_are_told_apart(text, encoding):
    assert decode_user_text(text.encode(encoding)) == text


def test_damaged_utf8_stays_utf8():
    assert decode_text("模型路径".encode()[:-1]) == "模型路\ufffd"
    assert decode_text("模型".encode() + b"\xff ok") == "模型\ufffd ok"
    assert decode_text(b"start" + bytes(4096) + b"end").endswith("\0end")


@settings(derandomize=True)
@given(st.binary())
def test_any_bytes_decode_to_text_that_can_be_shown(data):
    assert len(printable(decode_text(data) + decode_user_text(data)).encode().splitlines()) <= 1


def test_printable_spells_out_what_a_terminal_would_obey():
    assert printable("a\x1b[31m\n\u202eb\udcff\x9b") == r"a\x1b[31m\n\u202eb\udcff\x9b"
    assert printable("模型\u3000é C:\\x") == "模型\u3000é C:\\x"


@pytest.mark.parametrize("word", ["org/model:Q4_K_M", "./a-b_c.bin", "模型/权重"])
def test_plain_words_are_not_quoted(word):
    assert shell_word(word) == shell_word(word, windows=True) == word


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash")
def test_bash_reads_back_each_word():
    words = ["", "a b", "it's", "$HOME", "`x`", "*", "~", "a\\b", "a\n'b\\", "\x1b[0m1", "\u202e", "\udcff", "!x", "#"]
    line = "printf '%s\\0' " + " ".join(map(shell_word, words))
    assert line.isprintable()
    echoed = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    assert echoed.decode("utf-8", "surrogateescape").split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        ("C:\\models\\x", "C:\\models\\x"),
        ("C:\\my models\\", '"C:\\my models\\\\"'),
        ("a&b", '"a&b"'),
        ("$x", '"`$x"'),
        ("50%", '"50%"'),
        ("%A%", '"$([char]37)A$([char]37)"'),
        ('a"\n', '"a$([char]34)$([char]10)"'),
    ],
)
def test_words_are_quoted_for_cmd_and_powershell(word, quoted):
    assert shell_word(word, windows=True) == quoted
