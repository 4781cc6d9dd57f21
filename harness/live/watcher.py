"""The monitor's main loop on one node: it gathers its ranks' events, and judges them or passes them on."""

import itertools
import resource
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

from harness import wording
from harness.judging.base import skipped
from harness.launch.remote.connection import NodeConnection, wait
from harness.live import protocol, usage, verdicts
from harness.live.attempt import Attempt
from harness.live.gpus import GpuReader
from harness.live.local_rank import LocalRank
from harness.live.nodes import Followers, JudgingNode
from harness.live.outputs import Outputs, Results, describe, say
from harness.live.protocol import Hello
from harness.live.settings import Settings
from harness.report import outline
from harness.results.verdict import JobResult

_TICK_SECONDS = 0.5
_WRITE_SECONDS = 5  # at least; and writing takes no more than a tenth of the time
_LOCAL_RANKS_SECONDS = 1  # after rank 0 has joined, a rank that is still missing is on another node
_LISTENING_SECONDS = 120  # after the first step, by which time every rank has joined
_OTHER_NODES_SECONDS = 10  # for their ranks to end, after this node's command has
_GRACE_SECONDS = 15  # between SIGTERM and SIGKILL
_STOPPING_SECONDS = 120  # for so long after a signal to stop, a rank's death is no finding
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_MOST_ATTEMPTS = 200  # in the summary
_MANY_NODES = 8
_MANY_RANKS = 64  # above this, the ranks' own files are written only at the end


class Watcher:
    def __init__(self, settings: Settings, listener: socket.socket, parent: socket.socket, command: int) -> None:
        self._settings, self._listener, self._parent = settings, listener, parent
        listener.setblocking(False)
        self._command: psutil.Process | None = None
        with suppress(psutil.Error):
            self._command = psutil.Process(command)
        with suppress(OSError, ValueError):  # one connection for each node
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._outputs, self._gpus = Outputs(settings), GpuReader()
        self._local: list[LocalRank] = []
        self._earlier: list[JobResult] = []
        self._restarts = 0
        self._has_parent = True
        self._exit_code: int | None = None
        self._stop_asked_at: float | None = None
        self._aborted_at: float | None = None
        self._ended_at: float | None = None
        self._doomed: set[psutil.Process] = set()
        self._tick_due = self._write_due = self._publish_due = 0.0
        self.begin(0, time.monotonic())

    def begin(self, world_size: int, now: float) -> None:
        name = f"monitor-restart-{self._restarts}" if self._restarts else "monitor"
        self.attempt = Attempt(name, world_size, self._settings, now)
        self.followers, self._judging_node = Followers(), JudgingNode()
        self._joined_at: float | None = None
        self._stepping_since: float | None = None
        self._has_listened = self._is_following = self._is_released = False

    def run(self) -> None:
        while not self._is_finished(time.monotonic()):
            self.turn()
        self.finish(time.monotonic())

    def turn(self) -> None:
        connections = [rank.connection for rank in self._local] + self.followers.all_connections()
        connections += filter(None, [self._judging_node.connection])
        others = filter(None, [self._listener, self.followers.listener, self._parent if self._has_parent else None])
        if len(self.followers.connections) > _MANY_NODES:
            time.sleep(0.02)  # so that one turn serves many of them
        wait(connections, min(max(0.0, self._tick_due - time.monotonic()), _TICK_SECONDS), *others)
        now = time.monotonic()
        self._hear_parent(now)
        self._hear_ranks(now)
        self._hear_followers(now)
        self._hear_judging_node(now)
        if now >= self._tick_due:
            self._tick_due = now + _TICK_SECONDS
            self._examine_ranks(now)
            self._meet_other_nodes(now)
            self._judge(now)
            self._show(now)

    def _hear_parent(self, now: float) -> None:
        if self._has_parent:
            with suppress(BlockingIOError):
                received = b""
                with suppress(ConnectionError):
                    received = self._parent.recv(4096)
                self._has_parent = bool(received)
                for kind, number in map(str.split, received.decode().splitlines()):
                    if kind == "exit":
                        self._exit_code, self._ended_at = int(number), now
                    elif int(number) in _STOP_SIGNALS:
                        self._stop_asked_at = now
        elif self._ended_at is None and not _is_alive(self._command):
            self._ended_at = now

    def _hear_ranks(self, now: float) -> None:
        with suppress(OSError):
            while True:
                connected = self._listener.accept()[0]
                if pid := protocol.peer_process(connected):
                    self._local.append(LocalRank(NodeConnection(connected), pid, now))
                else:
                    connected.close()
        for rank in list(self._local):
            for kind, fields in rank.receive(now):
                if kind == "hello":
                    self._admit(rank, now)
                if kind == "address":
                    if rank.hello and not self._judging_node.is_calling:
                        self._judging_node.call(fields["address"], rank.hello.master_addr)
                else:
                    self._pass_on(rank, kind, fields, now)
                if kind == "hello":
                    self._pass_on(rank, "facts", vars(rank.facts), now)
            if not rank.connection.open:
                self._local.remove(rank)
                self._pass_on(rank, *rank.departure(), now)
                if rank.is_of_other_job:  # the watched one may have been waiting for it
                    self.attempt.liveness.note_progress()

    def _pass_on(self, rank: LocalRank, kind: str, fields: dict[str, Any], now: float) -> None:
        if rank.is_watched and rank.hello:
            self.attempt.apply(rank.hello.rank, kind, fields, now)
            if self._is_following:
                self._judging_node.send((rank.hello.rank, kind, fields))

    def _admit(self, rank: LocalRank, now: float) -> None:
        """Gives a process that says it is a rank its place: in this attempt, in the next one, or in none.

        It belongs to this attempt if it agrees with the ranks in it and its number is free. If not, it begins a new
        one, as after an elastic restart. But while ranks of a process group still run, it is of some other job.
        """
        assert rank.hello
        hello, ranks = rank.hello, self.attempt.ranks
        others = [other for other in self._local if other.is_watched and other.hello and other is not rank]
        holder = next((other for other in others if other.hello and other.hello.rank == hello.rank), None)
        if holder and holder.hello and hello.in_group and not holder.hello.in_group:
            holder.is_watched = False  # it was only the rank's parent
            others.remove(holder)
            ranks.pop(hello.rank, None)
        is_free = hello.rank not in ranks or (rank.is_watched and holder is None)
        here = (one.hello for one in ranks.values() if one.node == 0 and one.number != hello.rank)
        if ranks.world_size == hello.world_size and is_free and all(_agree(hello, other) for other in here):
            rank.is_watched = True
        elif not rank.is_watched and any(one.hello and (one.hello.in_group or not hello.in_group) for one in others):
            if hello.in_group or hello.world_size == 1:
                rank.is_of_other_job = self.attempt.has_other_job = True
        else:
            for other in others:
                other.is_watched = False
            self._restart(hello.world_size, now)
            rank.is_watched = True

    def _restart(self, world_size: int, now: float) -> None:
        if any(rank.hello.in_group or rank.steps or rank.left_at for rank in self.attempt.ranks.values()):
            self._end_attempt(now)
            results = self._results()
            self._outputs.write(self._earlier, results, "")
            self._earlier = [*self._earlier, results[0]]
            del self._earlier[1 : max(1, len(self._earlier) - _MOST_ATTEMPTS)]  # the first tells how it all began
            self._restarts += 1
            if not self._is_following:
                say(f"the job has started again, with {wording.count(world_size, 'rank')} (restart {self._restarts})")
        self.begin(world_size, now)

    def _hear_followers(self, now: float) -> None:
        for node, frame in self.followers.receive(now):
            if frame is None:
                for rank in self.attempt.ranks.values():
                    rank.is_unseen |= rank.node == node and not rank.has_exited
            elif frame.kind == "stopping":
                self._stop_asked_at = now
            else:
                for number, kind, fields in frame.fields["events"]:
                    self.attempt.apply(number, kind, fields, now, node)

    def _hear_judging_node(self, now: float) -> None:
        if not (connection := self._judging_node.connection):
            return
        while frame := connection.receive():
            if frame.kind == "welcome":
                self._is_following = True
                for rank in self._local:
                    if rank.is_watched and rank.hello:
                        self._judging_node.send((rank.hello.rank, "hello", vars(rank.hello)))
                        self._judging_node.send((rank.hello.rank, "facts", vars(rank.facts)))
            elif frame.kind == "abort":
                self._abort(now)
            self._is_released |= frame.kind == "bye"
        if not self._is_following and now - connection.heard_at > _OTHER_NODES_SECONDS:
            connection.close()  # the address was of an earlier attempt
        if not connection.open and self._is_following and not self._is_released:
            self._is_following = False
            say(f"the monitor on {self._judging_node.host} has gone, so this one judges its own node's ranks")

    def _examine_ranks(self, now: float, patience: float = 0) -> None:
        watched = [rank for rank in self._local if rank.is_watched]
        if stalled := [rank for rank in watched if rank.is_stalled(now)]:
            children, pids = usage.children_by_parent(), {rank.pid for rank in watched}
            for rank in stalled:
                for kind, fields in rank.examine(now, self._settings.timeout, children, pids):
                    self._pass_on(rank, kind, fields, now)
        on_gpus = [rank for rank in self.attempt.ranks.values() if rank.node == 0 and rank.facts.gpu_uuid]
        if on_gpus:
            self._gpus.start(now, at_once=patience > 0)
            readings = self._gpus.take(patience)
            for own in on_gpus:
                if gpu := readings.get(own.facts.gpu_uuid or ""):
                    self.attempt.apply(own.number, "gpu", gpu, now)
                    self._judging_node.send((own.number, "gpu", gpu))
        self._judging_node.flush()

    def _meet_other_nodes(self, now: float) -> None:
        joined = [rank for rank in self._local if rank.is_watched and rank.facts.backend and rank.hello]
        if self.followers.listener and self._stepping_since is None and self.attempt.ranks.steps():
            self._stepping_since = now
        has_waited = now - (self._stepping_since or now) > _LISTENING_SECONDS
        if has_waited or len(self.attempt.ranks) == self.attempt.ranks.world_size:
            self.followers.stop_listening()
        elif joined and not (self._is_following or self._has_listened):
            first = min(joined, key=lambda rank: rank.hello.rank if rank.hello else 0)
            self._joined_at = self._joined_at or now
            if not first.hello or first.hello.is_whole_job_local:
                return
            if 0 not in self.attempt.ranks:
                if not self._judging_node.is_calling:
                    first.connection.send("read address")
            elif first.hello.rank == 0 and now - self._joined_at >= _LOCAL_RANKS_SECONDS:
                self._has_listened = True
                try:
                    first.connection.send("post address", address=self.followers.listen(first.hello.master_addr))
                except OSError as error:
                    say(f"cannot listen for the monitors of the other nodes: {error.strerror}")

    def _judge(self, now: float) -> None:
        liveness = self.attempt.liveness
        is_asked = self._stop_asked_at is not None and now - self._stop_asked_at < _STOPPING_SECONDS
        liveness.is_stopping = is_asked or self._aborted_at is not None
        if self._is_following:
            if is_asked and self._judging_node.connection:
                self._judging_node.connection.send("stopping")
        else:
            for check, finding in self.attempt.judge(now):
                self._outputs.tell(self.attempt.name, check, finding)
                self._write_due = self._publish_due = now
            for remark in () if liveness.is_stopping else self.attempt.remarks():
                say(self._settings.secrets.mask(remark))
            may_abort = not any(rank.is_of_other_job and not rank.is_watched for rank in self._local)
            if liveness.is_hung and self._settings.aborts_on_hang and may_abort and not self.attempt.is_over:
                self.followers.tell("abort")
                self._abort(now)
        if self._aborted_at is not None and now - self._aborted_at > _GRACE_SECONDS:
            self._signal_job(signal.SIGKILL)

    def _abort(self, now: float) -> None:
        if self._aborted_at is None:
            self._aborted_at = now
            say("ending the job, as --on-hang abort asks")
            with suppress(OSError):
                self._parent.send(bytes([protocol.ABORTED]))
            self._signal_job(signal.SIGTERM)

    def _signal_job(self, number: int) -> None:
        """The command and all that it started. A shell in between would pass no signal on."""
        for process in [*filter(None, [self._command]), *self._doomed]:
            with suppress(psutil.Error):
                self._doomed |= {process, *process.children(recursive=True)}
        for rank in self._local:
            with suppress(psutil.Error):
                self._doomed.add(psutil.Process(rank.pid))
        for process in sorted(self._doomed, key=lambda process: process != self._command):
            with suppress(psutil.Error):  # psutil also refuses a number that another process has taken since
                process.send_signal(number)
                process.resume()

    def _show(self, now: float) -> None:
        cost = self._outputs.writing_seconds
        if now < self._publish_due and (now < self._write_due or self._outputs.is_writing):
            return
        is_writing = now >= self._write_due and not self._outputs.is_writing
        results = self._results(with_ranks=is_writing and self.attempt.ranks.world_size <= _MANY_RANKS)
        self._outputs.publish([*self._earlier, results[0]], self._rates())
        self._publish_due = now + max(1.0, 10 * (time.monotonic() - now))
        if is_writing:
            self._write_due = now + max(_WRITE_SECONDS, 10 * cost)
            moment = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
            self._outputs.write(self._earlier, results, f"The job was still running at {moment}.")

    def _rates(self) -> Iterator[tuple[str, int | None, str, float]]:
        if not self._is_following:
            rates = self.attempt.throughput.rates(recent=True)
            total = self.attempt.throughput.total(rates) | {"stalled_seconds": self.attempt.liveness.stalled_seconds}
            for number, own in itertools.chain([(None, total)], rates.items()):
                host = "" if number is None else self.attempt.ranks[number].hello.host
                yield from ((name, number, host, value) for name, value in own.items())

    def _results(self, with_ranks: bool = True) -> Results:
        if not self._is_following:
            return self.attempt.results(with_ranks)
        here = wording.ranks(self.attempt.ranks)
        judgement = skipped("judged_elsewhere", f"the monitor on {self._judging_node.host} judged {here}")
        name = f"{self.attempt.name}-from-rank-{min(self.attempt.ranks)}"
        job = JobResult(name=name, status="skip", world_size=0, backend="", running=not self.attempt.is_over)
        return verdicts.build(job, {"liveness": judgement}, {})

    def _is_finished(self, now: float) -> bool:
        if self._ended_at is None:
            return False
        if self._aborted_at is not None and any(map(_is_alive, self._doomed)):
            return now - self._aborted_at > 2 * _GRACE_SECONDS
        running = [rank for rank in self.attempt.ranks.values() if rank.is_running]
        patience = _OTHER_NODES_SECONDS if any(rank.node for rank in running) else 2 * _TICK_SECONDS
        return not running or now - self._ended_at > patience

    def _end_attempt(self, now: float) -> None:
        self._examine_ranks(now, patience=3)
        self.attempt.is_over = True
        self._judge(now)
        self.followers.close()
        self._judging_node.close()

    def finish(self, now: float) -> None:
        ending = "The command has ended." if self._exit_code is None else f"The command exited with {self._exit_code}."
        if self._aborted_at is not None:
            ending, self.attempt.cut_short = "The monitor ended the job.", "the monitor ended the job"
        elif self._exit_code != 0:
            self.attempt.cut_short = f"the command exited with {self._exit_code or 'an unknown code'}"
        self.attempt.liveness.has_command_failed = bool(self._exit_code)
        self._end_attempt(now)
        summary = self._outputs.write(self._earlier, self._results(), ending, is_last=True)
        report, job = self._outputs.close(), summary.jobs[-1]
        if self._is_following:
            say(f"{job.checks[0].message}, and has the report")
            return
        for problem in outline.problems(summary.model_copy(update={"jobs": [job]})):
            if problem.label == "unverified":
                say(describe(problem))
        rates = next(check for check in job.checks if check.name == "throughput")
        say(f"{summary.status.upper()}  {outline.checks_in_brief(job)}. {ending}")
        if rates.status == "pass":
            say(outline.headline(rates))
        if report:
            say(f"Report: {report}")


def _agree(one: Hello, other: Hello) -> bool:
    """A script may choose its port itself, just before it joins."""
    is_one_port = not (one.in_group and other.in_group) or one.master_port == other.master_port
    return is_one_port and one.restart == other.restart


def _is_alive(process: psutil.Process | None) -> bool:
    with suppress(psutil.Error):
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
