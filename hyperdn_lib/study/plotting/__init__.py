"""The figures and interactive controls of the notebooks."""
