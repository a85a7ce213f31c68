"""What the guide families share: parameters, plates, changes of variables and summaries."""
