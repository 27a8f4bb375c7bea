"""Training a slide model for regression or survival. run.py writes the run, and fit.py fits each head."""
