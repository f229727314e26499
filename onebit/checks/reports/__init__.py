"""A benchmark's record as a table, as Markdown and as a page with plots."""
