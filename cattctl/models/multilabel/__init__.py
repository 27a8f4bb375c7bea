"""Models that give several labels for one image: a backbone, and the head that an architecture names."""
