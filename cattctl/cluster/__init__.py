"""A cohort over many machines, on the engine's public API alone. Only `runner` and what it imports need Ray."""
