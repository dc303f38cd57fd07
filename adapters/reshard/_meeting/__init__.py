"""How the ranks of a trainer and of one engine replica find one another.

Trainer rank 0 is the host. It keeps a torch.distributed store at the address, which tells the others, its guests, the
port of each replica's door. They hand in a card there. When all have come, each gets the roster, and its socket goes on
to carry the connection's control messages. Everything that is said is JSON.
"""
