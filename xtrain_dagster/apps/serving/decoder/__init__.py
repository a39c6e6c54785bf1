"""Answering with the model as the gate runs it in torch: where no other server can, and in chat."""
