"""`fpconv cast`: from open sources to published outputs and their report."""
