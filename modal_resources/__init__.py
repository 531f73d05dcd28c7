"""Where a job runs: on this machine or on Modal. Importing this package imports nothing."""
