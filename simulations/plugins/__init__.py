"""Loading users' Python files, and finding what code they depend on."""
