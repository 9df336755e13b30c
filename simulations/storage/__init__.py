"""What is kept on disk: experiment and sweep files, their folders, and fingerprints."""
