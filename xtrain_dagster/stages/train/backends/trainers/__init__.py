"""A `TrainingTask` for each program. Adding one is a file here and a line in `table.py`."""
