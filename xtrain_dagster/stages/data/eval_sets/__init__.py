"""The items that models are scored on, which the data stages keep out of training."""
