"""Sender and Receiver, and all that lies between them and the C++ core."""
