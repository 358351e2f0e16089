"""Segmenter and its backends. Only the torch backend imports torch."""
