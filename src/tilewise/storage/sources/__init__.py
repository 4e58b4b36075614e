"""Arrays to read boxes from, and the cache of their blocks."""
