"""The processes that run a campaign's batches, on this machine or on a cluster.

Each worker owns a sandbox, and answers one task at a time.
"""
