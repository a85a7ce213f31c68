"""Runs a function once and writes its operators on a tape."""
