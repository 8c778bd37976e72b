"""Makes checks of what eager PyTorch raises on, and keeps the state as it was when one fails."""
