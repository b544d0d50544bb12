"""TVM's runtime on a simulated GPU."""
