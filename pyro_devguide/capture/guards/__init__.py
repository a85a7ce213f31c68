"""Notices when the state that a graph was recorded in has changed."""
