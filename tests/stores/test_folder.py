"""The server that hfd's and text-generation-webui's notes name."""

import pytest

from fetchsafe.stores.folder import from_hfd, from_webui
from tests.support.folders import write_files


@pytest.mark.parametrize(
    ("fields", "urls", "endpoint"),
    [
        ("HF_ENDPOINT=https://me:secret@hub.example:8443/prefix", "", "https://hub.example:8443"),
        ("HF_TOKEN=hf_secret HF_TOKEN=http://hub.example", "", "http://hub.example"),
        ("HF_TOKEN=hf_secret", "https://hub.example/org/model/resolve/main/a\n dir=.", "https://hub.example"),
        ("HF_ENDPOINT=https://hf-mirror.com", "", None),
        ("HF_TOKEN=hf_secret", "", None),
    ],
)
def test_hfds_notes_give_only_an_in_house_endpoint_and_no_credentials(tmp_path, fields, urls, endpoint):
    command = f"REPO_ID=org/model {fields} REVISION=main"
    write_files(tmp_path, {".hfd/last_download_command": command.encode(), ".hfd/aria2c_urls.txt": urls.encode()})
    assert from_hfd(str(tmp_path)).endpoint == endpoint


@pytest.mark.parametrize(("host", "endpoint"), [("hub.example", "https://hub.example"), ("huggingface.co", None)])
def test_webuis_notes_give_only_an_in_house_endpoint(tmp_path, host, endpoint):
    write_files(tmp_path, {"huggingface-metadata.txt": f"url: https://{host}/org/model\nbranch: main\n".encode()})
    assert from_webui(str(tmp_path)).endpoint == endpoint
