"""Running a step on IREE."""
