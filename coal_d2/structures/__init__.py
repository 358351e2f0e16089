"""Lumps, masks, boxes, run-length encoding, surface maps and their overlay."""
