"""What a viewer gets, and in which order."""
