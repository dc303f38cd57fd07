"""Hands the addresses of PyTorch's tensors to C++, and notices if the tensors are freed or written meanwhile."""
