"""What is kept of a run: its history, its trace and its checkpoint."""
