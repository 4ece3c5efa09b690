"""Under train.py: from flags to a job, run folders, devices, and the other commands."""
