"""Sending each result to the places that the operator named, until they take it."""
