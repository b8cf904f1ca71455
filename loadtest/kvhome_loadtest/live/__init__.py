"""Turns a workload into requests, and sends them to real endpoints."""
