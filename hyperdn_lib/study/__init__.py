"""The infrastructure of the notebooks: profiles, label sources, experiments, evaluation and reports."""
