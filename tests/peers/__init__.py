"""The real programs that a hospital's systems are tested against. Each module holds one, and `fixtures` starts them."""
