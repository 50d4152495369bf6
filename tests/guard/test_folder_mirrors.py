"""`run` with a folder as a mirror."""

from tests.support import witness
from tests.support.builders import sharded_model
from tests.support.folders import assert_holds, snapshot_folder, write_files

SNAPSHOT = "from huggingface_hub import snapshot_download as get; get('org/model')"


def test_run_takes_a_programs_files_from_a_mirror_folder(hub, run, cache, folder):
    repo = hub.add_repo("org/model", files := sharded_model())
    write_files(folder, files)
    assert run(SNAPSHOT, "--mirror", folder).code == 0
    assert_holds(snapshot_folder(cache, repo), files)
    assert hub.log.bytes_served() == 0


def test_files_that_a_program_loads_from_a_mirror_are_proven_without_a_stamp(hub, run, cache):
    witness.download(hub, hub.add_repo("org/model", sharded_model()), None)
    result = run(SNAPSHOT, "--mirror", cache)
    assert (result.code, "files verified" in result.stderr) == (0, True)
    assert not list(cache.rglob(".fetchsafe"))
