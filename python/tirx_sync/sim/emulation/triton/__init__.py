"""Triton and Gluon on a simulated GPU."""
