"""The typed settings that the commands and the API share, and what they mean to lower layers."""
