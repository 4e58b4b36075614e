"""Results being written: locked, hidden until they are whole, and resumable until then."""
