"""The fork server, whose children run compilers and may die."""
