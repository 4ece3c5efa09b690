"""Under data.py: from paths to splits, the index, lists of classes, and workers."""
