"""The files that hold a recording's tensors."""

import torch

from harness.instruments.replay.storage import Reader, Writer

WEIGHT = torch.arange(100_000.0)


def store(folder, tensor):
    stored = Writer(folder, rank=0, ranks_on_node=1, max_bytes=None).store(tensor)
    assert torch.equal(Reader(folder).load(stored), tensor)
    return folder / stored.file


def test_recordings_share_equal_tensors(tmp_path):
    first = store(tmp_path / "first", WEIGHT)
    assert store(tmp_path / "second", WEIGHT).samefile(first)
    assert not store(tmp_path / "third", WEIGHT + 1).samefile(first)


def test_a_file_that_another_run_has_only_begun_is_not_shared(tmp_path):
    (begun := store(tmp_path / "first", WEIGHT)).write_bytes(b"")
    assert not store(tmp_path / "second", WEIGHT).samefile(begun)
