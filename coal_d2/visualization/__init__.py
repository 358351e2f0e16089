"""Overlays, plots, tables and HTML reports. This package runs no model and imports no torch."""
