"""`data.quarantine`: what is set aside, and leaving it out of the data."""
