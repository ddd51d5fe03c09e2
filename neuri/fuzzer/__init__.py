"""Campaigns: many tests on all cores, and the report folder that they leave."""
