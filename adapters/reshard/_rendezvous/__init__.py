"""How the ranks of a trainer, and those of each engine replica, find one another.

Trainer rank 0 runs the server, and every other process is a client. A client proves that it has the token, and then
asks to join a group: there is one for each replica, one for the trainer's ranks alone, and one for each fan-out. When
rank 0 joins that group too and all ranks have come, each gets the membership. Its socket then goes on to carry the
group's control messages, in C++. All messages here are JSON.

torch.distributed's TCPStore would not do: it lets in anyone who can reach it, and does not show that a peer has died.
"""
