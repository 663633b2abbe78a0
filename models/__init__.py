"""What training and serving must agree on: the fold, features, text and the bundle."""
