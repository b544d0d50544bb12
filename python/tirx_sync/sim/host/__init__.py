"""TVM's host code, and the names that a TIRx source gives."""
