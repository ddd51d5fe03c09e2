"""`index.html`: a report folder as one page that needs no network."""

from neuri.fuzzer.page.page import Page

__all__ = ["Page"]
