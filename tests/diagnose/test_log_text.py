import pytest

from fetchsafe.diagnose.logs import decode_log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "gbk"])
@pytest.mark.parametrize(
    "noise", ["", "正在加载，请稍候。\n", "\x1b[31mError\x1b[0m\n", "\x1b[A\x1b[K\n", "\b\b\b\b 1/5", "50%|██  | 1/2\r"]
)
@pytest.mark.parametrize("folder", ["模型", "模型/甄嬛A"])
def test_a_chinese_path_survives_terminal_codes(encoding, noise, folder):
    line = f"OSError: Unable to load weights from D:/{folder}/m.bin\n"
    assert decode_log((noise * 40 + line).encode(encoding))[0].endswith(line)


@pytest.mark.parametrize("zeros", [1, 500, 4097])
def test_a_log_that_a_crash_padded_with_zeros_stays_utf8(zeros):
    line = "OSError: Unable to load weights from /data/模型/m.bin\n"
    assert decode_log(line.encode() + bytes(zeros)) == [line]


def test_utf16_letters_whose_bytes_spell_a_terminal_code_are_kept():
    assert decode_log("D:/甄嬛A/m.bin".encode("utf-16"))[0] == "D:/甄嬛A/m.bin"


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "cp1252"])
@pytest.mark.parametrize("zeros", [4, 4096])
def test_a_log_that_logrotate_began_with_zeros_keeps_its_error(encoding, zeros):
    text = 'Traceback (most recent call last):\n  File "/home/José/a.py", line 3\nOSError: it failed\n' * 5
    assert decode_log(bytes(zeros) + text.encode(encoding))[0].count("\nOSError: it failed\n") == 5
