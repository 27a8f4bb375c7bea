"""PyTorch definitions: extractors, aggregators, and the head that averages them."""
