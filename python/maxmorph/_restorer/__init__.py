"""`Restorer`: restoration that selects its method by validation."""
