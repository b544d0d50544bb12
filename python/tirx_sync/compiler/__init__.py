"""The only code that imports TVM's internals: the op registry, the overlay and the passes."""

# Importing TVM loads the plugin, which imports this package's modules. That must be over before
# any of them starts to import, or the plugin would find it half made.
import tvm  # noqa: F401
