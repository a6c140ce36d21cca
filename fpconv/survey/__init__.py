"""`fpconv stats`: what a model holds, what each format would cost, and what to do."""
