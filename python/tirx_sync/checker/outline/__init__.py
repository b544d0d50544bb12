"""A kernel reduced to what bears on synchronization: who does what, under which conditions."""
