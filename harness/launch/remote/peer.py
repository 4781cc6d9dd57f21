"""The judge's end of the connection to one agent."""

import time
from typing import Any

from harness.errors import HarnessError, Unverified
from harness.launch.node_group import Message
from harness.launch.rank_pipes import event_reader
from harness.launch.remote.connection import Frame, NodeConnection


class Peer:
    def __init__(self, node: int, connection: NodeConnection) -> None:
        self.node, self.connection = node, connection
        self.fate: str | None = None  # how it was lost, for good
        self.trouble: str | None = None  # why the current run cannot go on there
        self.messages: list[Message] = []
        self._asked, self._asked_at = 0, 0.0
        self._reply = Frame("reply", {"number": 0})

    @property
    def busy(self) -> bool:
        return not self.fate and self._reply.fields["number"] < self._asked

    def ask(self, do: str, body: bytes = b"", **arguments: Any) -> None:
        if not self.busy:
            self._asked_at = time.monotonic()
        self._asked += 1
        self.connection.send("request", body, number=self._asked, do=do, **arguments)

    def answer(self) -> Any:
        """To the last request; None if the node is lost."""
        fields = {} if self.fate else self._reply.fields
        if fields.get("reason"):
            raise Unverified(fields["reason"], f"on node {self.node}, {fields['error']}", fields["hint"])
        if "error" in fields:
            raise HarnessError(f"on node {self.node}: {fields['error']}")
        return None if self.fate else self._reply.body or fields.get("value")

    def listen(self, patience: float) -> None:
        """Takes in what has arrived, and notices if the node is gone."""
        while frame := self.connection.receive():
            if frame.kind == "reply":
                self._reply = frame
            elif frame.kind == "trouble":
                self.trouble = frame.fields["trouble"]
            else:
                content = frame.body if frame.kind == "output" else event_reader().validate_json(frame.body)
                self.messages.append(Message(frame.fields["rank"], content))
        if not self.fate and (fate := self.examine() or self._silence(patience)):
            self.fate = fate
            self.connection.close()

    def examine(self) -> str | None:
        """What has become of the node, if it is lost."""
        if self.connection.open:
            return None
        return "was cut off from the network, or went down" if self.connection.timed_out else "was killed, or stopped"

    def _silence(self, patience: float) -> str | None:
        silent = self.busy and time.monotonic() - max(self._asked_at, self.connection.heard_at) > patience
        return f"did not answer for {patience:g} s" if silent else None
