"""From the log to a promoted bundle."""
