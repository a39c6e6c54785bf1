"""Training with another program: Axolotl, Unsloth, torchtune or Primus."""
