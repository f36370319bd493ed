"""One CUDA main loop for compute capability 9.0, and the layer that compiles, caches and launches it."""
