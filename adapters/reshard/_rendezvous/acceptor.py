"""Answers at the host's address, on a thread of its own, so that guests can come while the trainer trains."""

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
from reshard._rendezvous.messages import JoinRequest
from reshard._rendezvous.reply_store import ReplyStore
from reshard._rendezvous.token import Token
from reshard._rendezvous.wire import MalformedError, Message, Wire, checked, number_of, text_of
from reshard._utils.arguments import MOST_RANKS, MOST_REPLICAS
from reshard._utils.deadline import POLL_SECONDS, Deadline, start_thread

# Beyond this many who have proved nothing, the one who came first is put out. A guest then dials again.
MOST_UNAUTHENTICATED = 128
ANSWER_SECONDS = 2.0
REPEAT_SECONDS = 0.5


@dataclass(eq=False)
class Peer:
    wire: Wire
    handshake: ServerHandshake
    ip: str
    news: str = ""  # What it was last told.
    told_at: float = 0.0


class Acceptor:
    """Whoever calls a method other than `stop` must hold `desk`."""

    def __init__(self, address: Address, token: Token, sender: str) -> None:
        self.desk = threading.Condition()  # Waiting on it lets the acceptor work.
        self.trouble: OSError | None = None  # Why it could not take the last guest in.
        self.refused = ""  # The IP address of the last guest that had another token.
        self.departed: list[JoinRequest] = []  # Of those who left the rooms that are being called.
        self.called: set[int] = set()
        self.called_off: dict[int, Failure] = {}  # The rooms that a trainer rank has given up on, in this update.
        self._arrivals: dict[int, int] = {}  # Of the trainer ranks that have checked in.
        self._token = token
        self._sender = sender
        self._strangers: dict[Peer, None] = {}  # In the order of their coming.
        self._trusted: set[Peer] = set()
        self._rooms: dict[int, dict[Peer, JoinRequest]] = {}
        self._cards: dict[Peer, JoinRequest] = {}
        self._notes = ReplyStore()
        self._process = os.getpid()
        with ExitStack() as stack:
            self._listener = stack.enter_context(sockets.listen(address))
            self.port: int = self._listener.getsockname()[1]
            self._bell, self._clapper = map(stack.enter_context, sockets.pair())
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._selector.register(self._listener, selectors.EVENT_READ)
            self._selector.register(self._bell, selectors.EVENT_READ)
            self._thread = start_thread(self._serve, "reshard-acceptor", daemon=True)
            stack.pop_all()

    def rooms(self) -> list[int]:
        return list(self._rooms)

    def guests(self, room: int) -> dict[Peer, JoinRequest]:
        return dict(self._rooms.get(room, {}))

    def sweep(self, room: int) -> None:
        """Puts out those who have hung up, even if the thread has yet to notice."""
        for visit in self.guests(room):
            self._listen_to(visit)

    def tell(self, rooms: Iterable[int], news: str) -> None:
        """It is repeated, so that a guest can tell when it is no longer so, as the host has frozen."""
        now = time.monotonic()
        for visit in (visit for room in rooms for visit in self.guests(room)):
            if visit.news != news or (news and now - visit.told_at > REPEAT_SECONDS):
                visit.wire.send({"news": news})
                visit.news, visit.told_at = news, now

    def hand_over(self, visit: Peer) -> Wire:
        self._selector.unregister(visit.wire.socket)
        self._strangers.pop(visit, None)
        self._trusted.discard(visit)
        if card := self._cards.pop(visit, None):
            del self._rooms[card.room][visit]
            if not self._rooms[card.room]:
                del self._rooms[card.room]
        return visit.wire

    def turn_away(self, visit: Peer, last_words: Message) -> None:
        visit.wire.send(last_words)
        self.hand_over(visit).socket.close()

    def stop(self, check_ins: int, farewell: float) -> None:
        # A forked process has neither the sockets nor the thread.
        if os.getpid() != self._process:
            return
        # The garbage collector may run this on any thread.
        is_elsewhere = threading.current_thread() is not self._thread
        try:
            Deadline(farewell * is_elsewhere).until(lambda: len(self._arrivals) >= check_ins)
        finally:
            with self._clapper, suppress(OSError):
                self._clapper.send(b"!", socket.MSG_NOSIGNAL)
        if is_elsewhere:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._attend():
                if self.trouble:
                    time.sleep(POLL_SECONDS)
        finally:
            with self.desk:
                with suppress(OSError):
                    self._listener.shutdown(socket.SHUT_RDWR)  # Frees the address, even in the midst of a fork.
                for visit in [*self._strangers, *self._trusted]:
                    self.hand_over(visit).socket.close()
                for own in self._selector, self._listener, self._bell:
                    own.close()

    def _attend(self) -> bool:
        events = self._selector.select()
        with self.desk:
            for key, _ in events:
                if key.fileobj is self._bell:
                    return False
                if key.fileobj is self._listener:
                    self._open_door()
                elif key.data in self._strangers or key.data in self._trusted:
                    self._listen_to(key.data)
        return True

    def _open_door(self) -> None:
        if len(self._strangers) >= MOST_UNAUTHENTICATED:
            self.hand_over(next(iter(self._strangers))).socket.close()
        try:
            connection = sockets.accept(self._listener)
            hands = ServerHandshake(self._token, self._sender, Address(*connection.getsockname()[:2]))
            visit = Peer(Wire(connection), hands, connection.getpeername()[0])
            self._selector.register(visit.wire.socket, selectors.EVENT_READ, visit)
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            if error.errno != errno.ENOTCONN:  # It has hung up already.
                self.trouble = error
            return
        self.trouble = None
        self._strangers[visit] = None
        visit.wire.send(visit.handshake.greeting())

    def _listen_to(self, visit: Peer) -> None:
        try:
            if visit in self._strangers:
                self._examine(visit)
            elif (message := visit.wire.try_receive()) is None:
                return
            elif "call_off" in message:
                room = number_of(message["call_off"], 0, MOST_REPLICAS - 1)
                self.called_off.setdefault(room, Failure.of(PeerError(text_of(message.get("reason")))))
                visit.wire.send({})
            elif "check_in" in message:
                rank = number_of(message["check_in"], 1, MOST_RANKS - 1)
                visit.wire.send({"arrival": self._arrivals.setdefault(rank, checked(message.get("arrival"), int))})
            elif "room" not in message:
                visit.wire.send(self._notes.answer(message), ANSWER_SECONDS)
            else:
                self._seat(visit, JoinRequest.from_json(message))
        except OSError:
            if (card := self._cards.get(visit)) and card.room in self.called:
                self.departed.append(card)
            self.hand_over(visit).socket.close()

    def _examine(self, visit: Peer) -> None:
        if (reply := visit.wire.try_receive(handshake.MOST_BYTES)) is None:
            return
        if (answer := visit.handshake.answer(reply))["proof"]:
            del self._strangers[visit]
            self._trusted.add(visit)
            visit.wire.send(answer)
        else:
            self.refused = visit.ip
            self.turn_away(visit, answer)

    def _seat(self, visit: Peer, card: JoinRequest) -> None:
        if visit in self._cards:
            raise MalformedError("a guest spoke out of turn")
        if card.ranks["trainer"] and card.room in self.called_off:
            self.turn_away(visit, {"failure": self.called_off[card.room]})
            return
        self._cards[visit] = self._rooms.setdefault(card.room, {})[visit] = card
