"""The part of `cumm`, spconv's companion, that callers of `spconv.utils` need."""
