"""Turn the core's findings, which are data, into words in the language of the kernel's source."""
