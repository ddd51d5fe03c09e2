"""What the TVM back end is made of."""
