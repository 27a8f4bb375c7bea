"""From a label table to a run folder. Tables, cohorts and evaluation work without PyTorch."""
