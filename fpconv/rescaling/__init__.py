"""Finding the powers of two by which weights shift, so that a model can run in float16."""
