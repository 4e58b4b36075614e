"""The public jobs. Each validates its arguments, plans, then runs."""
