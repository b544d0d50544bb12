"""Assertions on generated code."""
