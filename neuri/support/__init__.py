"""What a back end lacks, and whether it works."""
