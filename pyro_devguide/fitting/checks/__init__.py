"""Whether a fit can be trusted. Each problem names the sites at fault, and one next step."""
