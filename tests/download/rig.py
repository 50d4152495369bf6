"""A repo, a destination, and a way to download one into the other within the test's process."""

import contextlib
import functools
import hashlib

import pytest

import fetchsafe
from fetchsafe.stores.state.partial import Partial
from tests.download.tuning import SHORT_PAUSES, tuned
from tests.support.builders import KIB, MIB, safetensors_bytes
from tests.support.folders import assert_holds, read_files

REPO = "org/model"
BIG = "model.safetensors"
SMALL = "config.json"
HELD = [(0, MIB), (3 * MIB // 2, 2 * MIB)]
HELD_BYTES = 3 * MIB // 2


@functools.cache
def _model():
    return {
        BIG: safetensors_bytes(3 * MIB),
        "extra/small.safetensors": safetensors_bytes(20 * KIB, seed=1),
        SMALL: b'{"model_type": "mock", "note": "%s"}\n' % (b"padding " * 40),
        "empty.txt": b"",
    }


def model():
    return dict(_model())


def size_of(files):
    return sum(map(len, files.values()))


class Rig:
    def __init__(self, hub, folder, patch, tunings):
        self.hub, self.folder, self._patch, self._tunings = hub, folder, patch, tunings
        self.files = model()
        self.repo = hub.add_repo(REPO, self.files)
        self.notices = []
        self.tune(**SHORT_PAUSES)
        # As users set them. Nothing may come to depend on either.
        self.set_env({"HF_HUB_DOWNLOAD_TIMEOUT": "300", "HF_HUB_ETAG_TIMEOUT": "86400"})

    @property
    def partials(self):
        return self.folder / ".fetchsafe" / "partial"

    def tune(self, **fields):
        self._tunings.enter_context(tuned(**fields))

    def set_env(self, variables):
        for name, value in variables.items():
            self._patch.setenv(name, value)

    def keep_connections(self):
        """For exact counts of bytes: on a busy machine a healthy connection can look slow, and be replaced."""
        self.tune(replaces_slow=False, silence=100.0)

    def publish(self, files, **options):
        self.files = files
        self.repo = self.hub.add_repo(REPO, files, **options)

    def leave_partial(self, spans=HELD, name=BIG):
        """As an interrupted run does. Returns its name."""
        data = self.files[name]
        self.partials.mkdir(parents=True, exist_ok=True)
        partial = Partial(str(self.partials), hashlib.sha256(data).hexdigest(), len(data), "earlier")
        partial.create()
        for start, end in spans:
            for offset in range(start, end, 256 * KIB):
                partial.writer(0)(offset, memoryview(data)[offset : min(offset + 256 * KIB, end)])
        partial.shelve()
        return partial.name._replace(owner="idle")

    def run(self, watch=None, **options):
        def on_event(event):
            if isinstance(event, fetchsafe.Notice):
                self.notices.append(event)
            if watch:
                watch(event)

        return fetchsafe.get(REPO, **{"local_dir": self.folder, "progress": on_event, **options})

    def succeeds(self, **options):
        download = self.run(**options)
        assert (download.status, download.exit_code) == ("verified", 0)
        assert_holds(download.path, self.files)
        return download

    def fails(self, error, cause, patience=0.05, **options):
        """Checks the cause, the hint, and that every final name holds right bytes."""
        impatient = tuned(patience=patience, longest_patience=2 * patience, silent_patiences=100)
        with impatient, pytest.raises(error, match=cause) as caught:
            self.run(**options)
        assert caught.value.exit_code == 3
        assert caught.value.hint
        assert [name for name, data in read_files(self.folder).items() if data != self.files.get(name)] == []
        return caught.value

    def said(self, kind):
        return "\n".join(notice.message for notice in self.notices if notice.kind == kind)


@pytest.fixture
def rig(hub, tmp_path, monkeypatch):
    with contextlib.ExitStack() as tunings:
        yield Rig(hub, tmp_path / "out", monkeypatch, tunings)
