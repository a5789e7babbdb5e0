"""`hyperdn reproduce`: runs the notebooks, and writes the manifest and the report of a results directory."""
