"""Whether the live release is asked other things than it was made for."""
