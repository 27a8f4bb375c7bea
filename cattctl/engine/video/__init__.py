"""Endoscopy video: its frames, and what they add up to over time.

`decoding` reads a file with PyAV, and `recording` is the engine's side of that. `timeline` gathers the scored frames,
`episodes` smooths them, and `checks` gives the reasons for review.
"""
