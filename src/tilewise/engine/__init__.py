"""What every job shares: its arguments, its plan, its stages, and the one loop that runs them."""
