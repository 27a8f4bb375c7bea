"""Scoring single images with a multi-label bundle."""
