"""From keys on the command line to typed settings."""
