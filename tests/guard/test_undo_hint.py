"""`run` gives a way back to a file that it replaced."""

from tests.support.builders import shard_name, sharded_model
from tests.support.folders import write_files
from tests.support.hints import words_of

SNAPSHOT = "from huggingface_hub import snapshot_download as get; get('org/model'{})"


def test_run_says_how_to_undo_the_replacement_of_what_may_be_work(hub, run, cli, tmp_path):
    hub.add_repo("org/model", sharded_model())
    tuned = sharded_model(seed=9)[shard_name(1)]
    write_files(tmp_path / "out", {shard_name(1): tuned})
    lines = run(SNAPSHOT.format(", local_dir='out'")).stderr.splitlines()
    (warning,) = (line for line in lines if f"replaced {shard_name(1)}" in line)
    assert cli(*words_of(warning.partition("to put it back: fetchsafe ")[2])).code == 0
    assert (tmp_path / "out" / shard_name(1)).read_bytes() == tuned
