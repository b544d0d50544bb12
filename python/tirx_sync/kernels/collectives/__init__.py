"""Collectives across the GPUs of one host."""
