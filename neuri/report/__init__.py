"""The report folder: findings, the summary, known bugs and the page."""
