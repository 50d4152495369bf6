import pytest

from fetchsafe.runtime.settings import Settings, config_path
from tests.support.builders import KIB, MIB, sharded_model

SAMPLE = """\
# Défauts
endpoint = "https://file.invalid/"
mirrors = ["https://a.invalid", "https://b.invalid/hf"]
limit_rate = "5M"
connections = 4
"""


def write_config(text, encoding="utf-8"):
    config_path().parent.mkdir(parents=True, exist_ok=True)
    config_path().write_bytes(text.encode(encoding))


def values(settings):
    return settings.endpoint, settings.mirrors, settings.limit_rate, settings.connections


def test_flags_beat_the_environment_which_beats_the_file(monkeypatch):
    write_config(SAMPLE)
    monkeypatch.setenv("HF_ENDPOINT", "https://environment.invalid")
    assert Settings.load().endpoint == "https://environment.invalid"

    flagged = Settings.load("https://flag.invalid", mirrors=["https://c.invalid"], limit_rate="0", connections=2)
    assert values(flagged) == ("https://flag.invalid", ("https://c.invalid",), 0, 2)

    monkeypatch.setenv("HF_ENDPOINT", "")
    assert Settings.load().endpoint == "https://file.invalid"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_config_is_read_in_any_encoding_and_with_any_line_ends(monkeypatch, encoding, line_end):
    monkeypatch.delenv("HF_ENDPOINT")
    write_config(SAMPLE.replace("\n", line_end), encoding)
    mirrors = ("https://a.invalid", "https://b.invalid/hf")
    assert values(Settings.load()) == ("https://file.invalid", mirrors, 5 * MIB, 4)


def test_keys_may_be_spelt_as_the_flags_are():
    write_config('mirror = "https://a.invalid"\nlimit-rate = 2048\nmax-workers = 3\n')
    assert values(Settings.load())[1:] == (("https://a.invalid",), 2 * KIB, 3)


def test_a_command_uses_the_file_that_the_environment_names(hub, cli, tmp_path, monkeypatch):
    hub.add_repo("org/model", sharded_model())
    write_config("this one is not read")
    monkeypatch.delenv("HF_ENDPOINT")
    monkeypatch.setenv("FETCHSAFE_CONFIG", str(tmp_path / "own.toml"))
    absent = cli("get", "org/model")
    assert absent.code == 2
    assert "own.toml" in absent.stderr

    (tmp_path / "own.toml").write_text(f'endpoint = "{hub.url}"\nconnections = 1\n', "utf-8")
    assert cli("get", "org/model").code == 0
    assert hub.log.peak_transfers == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("conections = 4", ["unknown key 'conections'", "did you mean connections?"]),
        ("[fetchsafe]\nconnections = 4", ["unknown key 'fetchsafe'"]),
        ('token = "secret"', ["unknown key 'token'"]),
        ("connections = 0", ["connections: 0 is not"]),
        ("connections = true", ["connections: True is not"]),
        ('limit_rate = "fast"', ["limit_rate: 'fast' is not a rate"]),
        ("limit_rate = 5M", ["not valid TOML", "line 1"]),
        ('endpoint = "me:secret@a.invalid"', ["endpoint: not a URL"]),
        ('mirrors = ["https://a.invalid", 3]', ["mirrors: not a URL"]),
        ('mirrors = "https://a.invalid,https://b.invalid"', ["mirrors: not a URL"]),
        ('rate = "1M"\nlimit_rate = "2M"', ["limit_rate is set twice"]),
        ("version = 2", ["reads version 1"]),
        pytest.param("#" * 70_000, ["larger than 64 KiB"], id="large"),
    ],
)
def test_a_mistake_in_the_config_is_reported_with_its_path(hub, cli, text, words):
    write_config(text)
    result = cli("get", "org/model")
    assert result.code == 2
    assert all(word in result.stderr for word in [str(config_path()), *words]), result
    assert "secret" not in result.stderr
    assert not hub.log.requests()


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_a_config_with_chinese_comments_is_read(encoding):
    write_config("# 镜像设置：请勿修改\r\nconnections = 4  # 连接数\r\n", encoding)
    assert Settings.load().connections == 4
