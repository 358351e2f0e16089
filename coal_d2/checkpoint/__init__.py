"""Model files, restricted weight loading and format migrations."""
