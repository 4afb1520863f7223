"""What `fla-layers train` is made of."""
