"""Run single instructions on many operands, in the simulator and on a GPU."""
