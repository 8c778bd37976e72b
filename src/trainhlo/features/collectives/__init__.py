"""Captures steps that communicate with other processes."""
