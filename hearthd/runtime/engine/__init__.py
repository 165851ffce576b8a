"""Scheduling, the KV pool and drafts. It sees the model only as a Backend."""
