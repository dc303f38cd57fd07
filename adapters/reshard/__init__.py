"""Moves a trainer's weights to an inference engine, shard to shard. docs/python.md is the manual."""

from reshard._core import __version__
from reshard._endpoints import Aftermath, Group, Sink, Source
from reshard._errors import Error, InputError, PeerError, SystemError
from reshard._layout import Box, Buffer, Delivery, Offer, Piece, Shape, TensorInfo
from reshard._options import Options, Transport
from reshard._report import Audit, Report
from reshard._transfer.receiver import Receiver
from reshard._transfer.sender import Sender
from reshard._transfer.sending import Sending
from reshard._transfer.tensor_receiver import TensorReceiver

__all__ = [
    "Aftermath",
    "Audit",
    "Box",
    "Buffer",
    "Delivery",
    "Error",
    "Group",
    "InputError",
    "Offer",
    "Options",
    "PeerError",
    "Piece",
    "Receiver",
    "Report",
    "Sender",
    "Sending",
    "Shape",
    "Sink",
    "Source",
    "SystemError",
    "TensorInfo",
    "TensorReceiver",
    "Transport",
    "__version__",
]
