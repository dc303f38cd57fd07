"""How the ranks of a trainer, and those of each engine replica, find one another.

Trainer rank 0 is the host, and the others are its guests. The host's acceptor answers at the address at all times. A
guest proves that it has the token, hands in a card, and waits in a room: there is one for each replica, one for the
trainer's ranks alone, and one for each convoy. When the host calls a room and all have come, each gets the roster, and
its socket goes on to carry the connection's control messages. Everything that is said is JSON.
"""
