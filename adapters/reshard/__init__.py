"""Moves a trainer's weights to an inference engine, shard to shard. docs/python.md is the manual."""

from reshard._core import __version__
from reshard._endpoints import Group, Sink, Source
from reshard._errors import Error, InputError, PeerError, SystemError
from reshard._layout import Buffer, Offer, Piece, TensorInfo
from reshard._options import Options
from reshard._receiver import Receiver
from reshard._report import Audit, Report
from reshard._sender import Sender
from reshard._sending import Sending
from reshard._tensor_receiver import TensorReceiver

__all__ = [
    "Audit",
    "Buffer",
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
    "Sink",
    "Source",
    "SystemError",
    "TensorInfo",
    "TensorReceiver",
    "__version__",
]
