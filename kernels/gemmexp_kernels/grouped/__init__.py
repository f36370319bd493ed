"""Grouped products: public functions, a PyTorch reference, portable Triton kernels and the Hopper launcher."""
