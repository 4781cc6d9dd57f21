"""The table of torch's messages holds what the installed torch really says."""

import mmap
from pathlib import Path

import pytest
import torch

from harness import torch_messages

pytestmark = pytest.mark.slow

TABLE = [one for one in vars(torch_messages).values() if isinstance(one, torch_messages.Messages)]


def absent_from_torch(texts):
    folder, left = Path(torch.__file__).parent, set(texts)
    for path in [*folder.glob("lib/lib[tc]*.so"), *folder.rglob("*.py")]:
        if left and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                left = {text for text in left if content.find(text.encode()) < 0}
    return left


def test_every_message_is_in_torch_and_a_reworded_one_is_noticed():
    texts = [torch_messages.NONDETERMINISTIC, torch_messages.WEIGHTS_ONLY]
    texts += [text for messages in TABLE for text in messages.in_every_build]
    if torch.version.cuda:
        texts += [text for messages in TABLE for text in messages.in_cuda_builds]
    if torch.__version__ >= "2.13":
        texts += [text for messages in TABLE for text in messages.in_2_13]
    reworded = "Connection was closed by the peer"
    assert absent_from_torch([*texts, reworded]) == {reworded}
