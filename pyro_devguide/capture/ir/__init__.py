"""The tape that a recording writes, and the rewrites of it."""
