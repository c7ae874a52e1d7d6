"""Dataset audit: shortcut features that predict the label, and leakage between splits."""
