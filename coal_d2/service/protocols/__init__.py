"""The protocols through which a control system reads the tags and receives picks."""
