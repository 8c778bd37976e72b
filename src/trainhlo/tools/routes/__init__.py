"""What an export through another tracer needs beside that tracer. Start with `route.py`."""
