"""The monitor's parts that need no job."""

import json
import socket
import time

from engine import wait_for

from harness.launch.remote.connection import NodeConnection, wait
from harness.live.judges.history import Floors, StepTimes
from harness.live.nodes import Followers


def test_only_a_caller_with_the_token_is_heard():
    followers = Followers()
    _, port, token = json.loads(followers.listen("127.0.0.1"))
    assert followers.listener.getsockname()[0] == "127.0.0.1"
    stranger, node = (NodeConnection(socket.create_connection(("127.0.0.1", port))) for _ in range(2))
    heard = []
    for caller, word in ((stranger, "guess"), (node, token)):
        caller.send("hello", token=word)
        caller.send("events", events=word)

    def has_answered_both():
        wait([stranger, node, *followers.all_connections()], 0.01)
        heard.extend(frame.fields["events"] for _, frame in followers.receive(time.monotonic()))
        return heard and not stranger.open

    wait_for(has_answered_both)
    assert (heard, len(followers.connections)) == ([token], 1)
    followers.close()
    node.close()


def test_a_long_job_s_history_stays_small_and_keeps_its_shape():
    times, floors = StepTimes(), Floors()
    for step in range(1, 100_001):
        times.add(step, 1 if step <= 51_200 else 3, 0)
        floors.add(step * (10 if step % 2 else 1))
        if step % 10 == 0:
            floors.end_window(step)
    assert times.means(1) == [1] * 50 + [3] * 48
    assert 8 <= len(floors.values) < 16
    assert all(floor <= step for floor, step in floors.values)
