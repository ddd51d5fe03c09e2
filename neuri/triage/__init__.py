"""From a failure to a diagnosis: deduplication, reduction, the culprit and a reproducer."""
