"""The processes that run a campaign's batches, on this machine or on a cluster.

Each seat of a crew has an agent, which owns a sandbox and answers one job at a time.
"""
