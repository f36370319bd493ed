"""Dense and grouped products: public functions, a PyTorch reference, Triton kernels and the Hopper launcher."""
