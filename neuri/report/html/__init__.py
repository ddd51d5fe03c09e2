"""`index.html`: a report folder as one page that needs no network."""

from neuri.report.html.render import Page

__all__ = ["Page"]
