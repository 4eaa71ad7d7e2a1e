"""A package, so that its modules can share servers through package-scoped fixtures."""
