"""CUDA's own interfaces on a simulated GPU."""
