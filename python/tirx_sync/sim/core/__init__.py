"""The native library, and the programs, arrays and mappings that it works on."""
