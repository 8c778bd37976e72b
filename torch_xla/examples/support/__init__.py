"""What the recipes share, apart from the trainer: data, models, flags and the plumbing of each route."""
