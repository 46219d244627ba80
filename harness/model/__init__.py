"""The types that the processes share, each defined once. msgspec checks them where they are read."""
