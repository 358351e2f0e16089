"""The SQLite history: statistics per camera and minute, alarms with their snapshots, and camera settings."""

from coal_d2.service.store.schema import DATABASE_FILE_NAME, DAY, HOUR, MINUTE, round_down, round_up
from coal_d2.service.store.store import Store

__all__ = ["DATABASE_FILE_NAME", "DAY", "HOUR", "MINUTE", "Store", "round_down", "round_up"]
