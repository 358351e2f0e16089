"""The engines: libraries that run a bundle's graphs."""
