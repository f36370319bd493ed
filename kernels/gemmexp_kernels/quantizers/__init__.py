"""Quantizers: public functions, a PyTorch reference, and Triton kernels that equal it bit for bit."""
