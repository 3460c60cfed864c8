"""Bindings to the peers that are C libraries."""
