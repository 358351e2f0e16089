"""Errors, signals, redaction, input limits, custom imports and CPU counts."""
