"""Running a step: one file for each runtime. Nothing here needs torch."""
