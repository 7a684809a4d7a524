"""Policies and learning steps that several methods share."""
