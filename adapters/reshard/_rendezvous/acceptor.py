"""Serves the rendezvous's sockets on a thread of its own, so that clients can come while the trainer trains."""

import errno
import os
import selectors
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from reshard._errors import Failure, PeerError
from reshard._rendezvous import handshake, sockets
from reshard._rendezvous.address import Address
from reshard._rendezvous.handshake import ServerHandshake
from reshard._rendezvous.messages import STATUS_SECONDS, JoinRequest
from reshard._rendezvous.replies import ReplyStore
from reshard._rendezvous.token import Token
from reshard._rendezvous.wire import MalformedError, Message, Wire, checked, number_of
from reshard._utils.arguments import MOST_RANKS, MOST_REPLICAS
from reshard._utils.deadline import POLL_SECONDS, Deadline, start_thread

# Beyond this many peers that have proved nothing, the oldest is disconnected. A client then dials again.
MOST_UNAUTHENTICATED = 128
ANSWER_SECONDS = 2.0


@dataclass(eq=False)
class Peer:
    wire: Wire
    handshake: ServerHandshake
    ip: str
    request: JoinRequest | None = None
    status: str = ""  # What it was last told, and when.
    told_at: float = 0.0


class Acceptor:
    """Whoever calls a method other than `take` and `stop` must hold `lock`."""

    def __init__(self, address: Address, token: Token, sender_id: str = "", expected: int = 0) -> None:
        """If a number of clients is `expected`, all may come at once, and it stops if it cannot accept one."""
        self._expected = expected
        self.lock = threading.Condition()  # Waiting on it lets the thread work.
        self.error: OSError | None = None  # Why the last connection could not be accepted.
        self.refused_ip = ""  # Of the last client that had another token.
        self.departed: dict[int, list[JoinRequest]] = {}  # For each group that the server waits for: who has left it.
        self.cancelled: dict[int, Failure] = {}  # The groups that a trainer rank has given up on, in this update.
        self._arrivals: dict[int, int] = {}  # Of the trainer ranks that have registered.
        self._token = token
        self._sender_id = sender_id
        self._unauthenticated: dict[Peer, None] = {}  # The oldest first.
        self._authenticated: set[Peer] = set()
        self._groups: dict[int, dict[Peer, JoinRequest]] = {}
        self._replies = ReplyStore()
        self._process = os.getpid()
        with ExitStack() as stack:
            self._listener = stack.enter_context(sockets.listen(address))
            self.port: int = self._listener.getsockname()[1]
            self._stop_reader, self._stop_writer = map(stack.enter_context, sockets.pair())
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._selector.register(self._listener, selectors.EVENT_READ)
            self._selector.register(self._stop_reader, selectors.EVENT_READ)
            self._thread = start_thread(self._serve, "reshard-rendezvous", daemon=True)
            stack.pop_all()

    def group_ids(self) -> list[int]:
        return list(self._groups)

    def waiting_in(self, group_id: int) -> dict[Peer, JoinRequest]:
        return dict(self._groups.get(group_id, {}))

    def drop_disconnected(self, group_id: int) -> None:
        """The thread may have yet to notice them."""
        for peer in self.waiting_in(group_id):
            self._read(peer)

    def send_status(self, group_ids: Iterable[int], status: str) -> None:
        now = time.monotonic()
        for peer in (peer for group_id in group_ids for peer in self.waiting_in(group_id)):
            if peer.status != status or (status and now - peer.told_at > STATUS_SECONDS):
                peer.wire.send({"status": status})
                peer.status, peer.told_at = status, now

    def reject(self, group_ids: Iterable[int], failure: Failure) -> None:
        for peer in (peer for group_id in group_ids for peer in self.waiting_in(group_id)):
            self._close_with(peer, {"failure": failure})

    def detach(self, peer: Peer) -> Wire:
        """Stops serving the peer, whose socket is then the caller's."""
        self._selector.unregister(peer.wire.socket)
        self._unauthenticated.pop(peer, None)
        self._authenticated.discard(peer)
        if request := peer.request:
            del self._groups[request.group_id][peer]
            if not self._groups[request.group_id]:
                del self._groups[request.group_id]
        return peer.wire

    def take(self, group_id: int, rank: int, deadline: Deadline) -> Wire | None:
        """Waits for one rank of a group, and detaches it."""
        with self.lock:
            while deadline.has_time():
                for peer, request in self.waiting_in(group_id).items():
                    if request.first_rank[1] == rank:
                        return self.detach(peer)
                self.lock.wait(0.001)
        return None

    def stop(self, registrations: int = 0, linger: float = 0) -> None:
        # A forked process has neither the sockets nor the thread.
        if os.getpid() != self._process:
            return
        # The garbage collector may run this on any thread.
        is_elsewhere = threading.current_thread() is not self._thread
        try:
            Deadline(linger * is_elsewhere).until(lambda: len(self._arrivals) >= registrations)
        finally:
            with self._stop_writer, suppress(OSError):
                self._stop_writer.send(b"!", socket.MSG_NOSIGNAL)
        if is_elsewhere:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._handle_events() and not (self.error and self._expected):
                if self.error:
                    time.sleep(POLL_SECONDS)
        finally:
            with self.lock:
                with suppress(OSError):
                    self._listener.shutdown(socket.SHUT_RDWR)  # Frees the address, even in the midst of a fork.
                for peer in [*self._unauthenticated, *self._authenticated]:
                    self.detach(peer).socket.close()
                for own in self._selector, self._listener, self._stop_reader:
                    own.close()

    def _handle_events(self) -> bool:
        events = self._selector.select()
        with self.lock:
            for key, _ in events:
                if key.fileobj is self._stop_reader:
                    return False
                if key.fileobj is self._listener:
                    self._accept()
                elif key.data in self._unauthenticated or key.data in self._authenticated:
                    self._read(key.data)
        return True

    def _accept(self) -> None:
        if len(self._unauthenticated) >= MOST_UNAUTHENTICATED + self._expected:
            self.detach(next(iter(self._unauthenticated))).socket.close()
        try:
            connection = sockets.accept(self._listener)
            begun = ServerHandshake(self._token, self._sender_id, Address(*connection.getsockname()[:2]))
            peer = Peer(Wire(connection), begun, connection.getpeername()[0])
            self._selector.register(peer.wire.socket, selectors.EVENT_READ, peer)
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            if error.errno != errno.ENOTCONN:  # It has disconnected already.
                self.error = error
            return
        self.error = None
        self._unauthenticated[peer] = None
        peer.wire.send(peer.handshake.greeting())

    def _read(self, peer: Peer) -> None:
        try:
            if peer in self._unauthenticated:
                self._authenticate(peer)
            elif (message := peer.wire.try_receive()) is None:
                return
            elif "cancel" in message:
                replica = number_of(message["cancel"], 0, MOST_REPLICAS - 1)
                self.cancelled.setdefault(replica, Failure.of(PeerError(checked(message.get("reason"), str))))
                peer.wire.send({})
            elif "register" in message:
                rank = number_of(message["register"], 1, MOST_RANKS - 1)
                peer.wire.send({"arrival": self._arrivals.setdefault(rank, checked(message.get("arrival"), int))})
            elif "group_id" in message:
                self._add_to_group(peer, checked(message, JoinRequest))
            else:
                peer.wire.send(self._replies.answer(message), ANSWER_SECONDS)
        except OSError:
            if peer.request and peer.request.group_id in self.departed:
                self.departed[peer.request.group_id].append(peer.request)
            self.detach(peer).socket.close()

    def _authenticate(self, peer: Peer) -> None:
        if (reply := peer.wire.try_receive(handshake.MOST_BYTES)) is None:
            return
        if (answer := peer.handshake.answer(reply))["proof"]:
            del self._unauthenticated[peer]
            self._authenticated.add(peer)
            peer.wire.send(answer)
        else:
            self.refused_ip = peer.ip
            self._close_with(peer, answer)

    def _add_to_group(self, peer: Peer, request: JoinRequest) -> None:
        request.check()
        if peer.request:
            raise MalformedError("a client has asked to join twice")
        if request.ranks["trainer"] and request.group_id in self.cancelled:
            self._close_with(peer, {"failure": self.cancelled[request.group_id]})
        else:
            peer.request = self._groups.setdefault(request.group_id, {})[peer] = request

    def _close_with(self, peer: Peer, message: Message) -> None:
        peer.wire.send(message)
        self.detach(peer).socket.close()
