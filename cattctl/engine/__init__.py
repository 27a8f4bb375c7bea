"""From a slide to a result. Nothing here needs PyTorch."""
