"""Running tasks: executors, budgets, prefetching and progress. No arrays, no formats."""
