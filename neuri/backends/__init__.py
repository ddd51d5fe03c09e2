"""The compilers under test, the processes that they run in, and what each is known to lack."""
