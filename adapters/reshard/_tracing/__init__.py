"""Learns where code that loads or converts weights puts each element, by running it on stand-ins.

A stand-in is a meta tensor, which has no memory. The `recorder` sees each PyTorch operator that the code runs. In a
stand-in's `contents` it notes which boxes hold which elements of which tensor, by the integer arithmetic of `geometry`.
Engines' loaders are traced that way, and so is Megatron-Bridge's export.
"""
