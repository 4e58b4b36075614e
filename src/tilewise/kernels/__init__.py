"""Numba loops on plain arrays. They release the GIL and start no threads of their own."""
