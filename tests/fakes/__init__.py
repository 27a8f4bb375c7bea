"""NVIDIA's libraries as their documentation describes them, for machines with no GPU. They are strict about it."""
