"""The entry point that ``import tvm`` calls."""


def autoload() -> None:
    """Load the plugin."""
