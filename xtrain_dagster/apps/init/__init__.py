"""Writing a first recipe for some data and this machine."""
