"""Improving on one logged controller, by replaying its logs with other actions."""
