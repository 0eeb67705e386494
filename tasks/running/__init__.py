"""Running one job: its folder, its files, and the process that can be stopped."""
