"""The passes that make a cast's plan. None of them reads a tensor's values."""
