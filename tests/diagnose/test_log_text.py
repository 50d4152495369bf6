import pytest

from fetchsafe.diagnose.log_text import readings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk"])
@pytest.mark.parametrize("noise", ["", "\x1b[31mError\x1b[0m\n", "\x1b[A\x1b[K\n", "\b\b\b\b 1/5", "50%|██  | 1/2\r"])
@pytest.mark.parametrize("folder", ["模型", "模型/甄嬛A"])
def test_a_chinese_path_survives_terminal_codes(encoding, noise, folder):
    line = f"OSError: Unable to load weights from D:/{folder}/m.bin\n"
    assert readings((noise * 40 + line).encode(encoding))[0].endswith(line)


def test_utf16_letters_whose_bytes_spell_a_terminal_code_are_kept():
    assert readings("D:/甄嬛A/m.bin".encode("utf-16"))[0] == "D:/甄嬛A/m.bin"
