"""Sender and Receiver, and all that lies between them and the C++ core.

One `Sender.send` goes through these, on every trainer rank:

    lease        WeightLease        acquires the trainer's tensors, and watches that they do not change
    sending      Sending            runs the rest, on this thread or in the background
    scheduler    TransferScheduler  takes the replicas through the update, side by side
    membership   ReplicaLinks       agrees with the other trainer ranks on which replicas those are
    link         TrainerLink        joins a replica, negotiates layouts, and tells it what comes next
    connection   Connection         has C++ move the bytes: for one replica, or for all of a FanOutGroup
    callbacks    SourceCallbacks    gives C++ the tensors' addresses

On an engine's rank, `Receiver.receive` has an EngineLink follow the trainer's commands. It ends in the same Connection,
from which C++ calls SinkCallbacks.
"""
