"""Many executions of one scenario: sampled by ``explore``, and enumerated by ``verify``."""
