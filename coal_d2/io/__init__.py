"""Images, video, input discovery and output directories."""
