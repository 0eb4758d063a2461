"""What is kept on disk: runs, checkpoints, exports and folders of samples."""
