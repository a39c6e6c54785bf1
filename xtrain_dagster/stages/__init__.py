"""The stages. Each package declares its own in `stages.py`."""
