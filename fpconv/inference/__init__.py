"""Running a model: one `Evaluator` interface, with a folder for each runtime."""
