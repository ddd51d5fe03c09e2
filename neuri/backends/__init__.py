"""The compilers under test: a back end for each, and the registry that finds them."""
