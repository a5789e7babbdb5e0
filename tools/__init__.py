"""What only maintainers run: building the shipped weights."""
