"""Reference implementations, the self-test and plots."""
