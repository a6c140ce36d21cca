"""The rules for what must keep its type. Each yields units, with the reason to keep them."""
