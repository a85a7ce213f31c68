"""What running a model shows of it: its sites, plates and supports, and what they depend on.

Guides, `fit` and the runner all start from `survey`.
"""
