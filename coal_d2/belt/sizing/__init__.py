"""Sizes, masses and passing curves from instance masks."""
