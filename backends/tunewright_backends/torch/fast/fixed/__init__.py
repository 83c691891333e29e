"""The fast path on an NVIDIA GPU: steps of a few fixed shapes, each replayed as a CUDA graph.

Launched one by one from Python, a step's thousand small kernels would leave the GPU idle most of the time.
"""
