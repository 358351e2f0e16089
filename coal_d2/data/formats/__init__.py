"""Readers and serializers of the annotation formats."""
