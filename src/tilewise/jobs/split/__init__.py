"""`tw.split`."""
