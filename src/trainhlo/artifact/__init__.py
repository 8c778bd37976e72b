"""The saved step: its signature, module, state and files. Nothing here needs torch."""
